"""How conditions, measures, models and data sets are named and coloured for a reader."""

import re

import pandas as pd

SHARPNESS = ["fisher_rao", "sam_sharpness", "relative_flatness"]
# Each measure of reliability, and the direction in which it is better.
RELIABILITY = {"test_accuracy": +1, "ece": -1, "corruption_accuracy": +1, "disagreement": -1}

# Okabe and Ito's colour-blind-safe palette; markers repeat the distinction for print.
CONDITION_STYLES = {
    "baseline": ("#000000", "o"),
    "sam": ("#0072B2", "s"),
    "augment": ("#E69F00", "^"),
    "augment_sam": ("#D55E00", "D"),
    "weight_decay": ("#009E73", "v"),
    "weight_decay_sam": ("#CC79A7", "P"),
}

LABELS = {
    "baseline": "Baseline",
    "sam": "SAM",
    "augment": "Augment",
    "augment_sam": "Augment + SAM",
    "weight_decay": "Weight decay",
    "weight_decay_sam": "Weight decay + SAM",
    "resnet18": "ResNet-18",
    "vgg19": "VGG-19",
    "vit": "ViT",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "tiny_imagenet": "Tiny ImageNet",
    "three_hump_camel": "Three-hump camel",
    "mlp": "MLP",
    "p": "p",
    "id": "ID",
    "dataset": "Data set",
    "rho_sweep": "SAM's radius",
    "relative_flatness": "Relative flatness",
    "hessian_trace": "Hessian trace",
    "adaptive_sharpness": "Adaptive (average)",
    "gradient_norm": "Gradient norm",
    "weight_norm": "Weight norm",
    "test_accuracy": "Test accuracy",
    "rho": "SAM's ρ",
    "label_noise": "Random labels",
    "loss": "Training loss",
    "generalisation_gap": "Gap (points)",
    "ece": "ECE",
    "corruption_accuracy": "Corruption accuracy (%)",
    "fisher_rao": "Fisher-Rao norm",
    "fisher_rao_exact": "Fisher-Rao (exact)",
    "sam_sharpness": "SAM sharpness",
    "sam_sharpness_linear": "SAM sharpness (linear)",
    "relative_flatness_summed": "Relative flatness (summed)",
    "hessian_top_eigenvalue": "Top eigenvalue",
    "adaptive_sharpness_worst": "Adaptive (worst case)",
    "input_jacobian_norm": "Input Jacobian norm",
}


def label(name: object) -> str:
    """The reader's name for one of our identifiers, such as a column."""
    text = str(name)
    if radius := re.fullmatch(r"adversarial_accuracy_(\d+)", text):
        return f"PGD at {radius[1]}/255"
    if radius := re.fullmatch(r"sam_sharpness_at_(.+)", text):
        return f"ρ = {radius[1]}"
    return LABELS.get(text, text[:1].upper() + text[1:].replace("_", " "))


def value_label(value: object) -> str:
    """The reader's name for a cell's value. A user's own names stay as they are."""
    return LABELS.get(str(value), str(value))


def describe(runs: pd.DataFrame) -> str:
    """The network, the data, and those of the training settings that all `runs` share."""
    phrases = {
        "width": "width {}",
        "train_examples": "{:,} training and",
        "test_examples": "{:,} test examples",
        "epochs": "{:,} epochs",
        "batch_size": "batch {}",
        "learning_rate": "rate {:g}",
    }
    first = runs.iloc[0]
    shared = [text.format(first[key]) for key, text in phrases.items() if runs[key].nunique() == 1]
    shared.append("pretrained" if first.pretrained else "from scratch")
    settings = ", ".join(shared).replace(" and,", " and")
    return f"{value_label(first.model)} on {value_label(first.dataset)} ({settings})"
