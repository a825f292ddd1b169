import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from flatsharp.data import Split, dataset_name, load_images
from flatsharp.data.catalogue import PUBLISHED


def sha(pixels):
    return hashlib.sha256(np.ascontiguousarray(pixels)).hexdigest()


def by_the_rule(examples, per_class):
    """The subset rule, spelt out on (H x W x 3 pixels, label, ...) tuples."""
    classes = {}
    for pixels, label, *_ in examples:
        classes.setdefault(label, []).append((sha(pixels), label))
    return sorted(pair for pairs in classes.values() for pair in sorted(pairs)[:per_class])


def listed(split):
    pixels = split.images.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    return list(zip(map(sha, pixels), split.labels.tolist(), strict=True))


def test_a_subset_is_the_first_digests_of_each_class_in_digest_order(root, sample):
    (images := sample(train=5, test=3)).parquet(root / "cifar10")
    for _ in ("decoded", "cached"):
        data = load_images("cifar10", train_per_class=2, test_per_class=1)
        assert listed(data.train) == by_the_rule(images.parts["train"], 2)
        assert listed(data.test) == by_the_rule(images.parts["test"], 1)
        assert (data.train.images.dtype, data.train.labels.dtype) == (torch.uint8, torch.int64)
    assert load_images("cifar10").train.subset(4).subset(2).digest == data.train.digest


@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(1, 3))
def test_subset_keeps_the_first_rows_of_each_class(labels, count):
    labels *= count
    split = Split(torch.arange(len(labels)).byte().view(-1, 1, 1, 1), torch.tensor(labels))
    expected = [row for row, label in enumerate(labels) if labels[:row].count(label) < count]
    assert split.subset(count).images.flatten().tolist() == expected


def test_the_digest_covers_shape_pixels_and_labels():
    images, labels = torch.arange(24).byte().view(2, 1, 3, 4), torch.tensor([0, 1])
    others = [(images.view(2, 1, 4, 3), labels), (images + 1, labels), (images, 1 - labels)]
    assert len({Split(*pair).digest for pair in [(images, labels), *others]}) == 4
    strided = images.transpose(2, 3).contiguous().transpose(2, 3)
    assert Split(strided, labels).digest == Split(images, labels).digest


def test_digits_train_on_the_first_thirty_of_each_class():
    digits, data = load_digits(), load_images("digits")
    rgb = np.round(digits.images / 16 * 255).astype(np.uint8)[..., None].repeat(3, -1)
    examples = list(zip(rgb, digits.target.tolist(), strict=True))
    train = by_the_rule(examples, 30)
    assert data.train.images.shape == (300, 1, 8, 8)
    assert listed(data.train) == train
    assert listed(data.test) == [pair for pair in by_the_rule(examples, None) if pair not in train]


def test_the_digests_that_stored_runs_depend_on_do_not_drift():
    data = load_images("digits")
    assert (data.train.digest[:16], data.test.digest[:16]) == (
        "dcbe3a0db5a69368",
        "bf1a2d61b29293fc",
    )


def test_real_images_keep_their_digests_and_the_official_class_order(real_data, monkeypatch):
    if not (real_data / "cifar100").is_dir():
        pytest.skip("needs CIFAR-100")
    monkeypatch.setenv("FLATSHARP_DATA", str(real_data))
    data = load_images("CIFAR-100", train_per_class=60, test_per_class=20)
    assert (data.train.digest[:16], data.test.digest[:16]) == (
        "4ecebd9e8a2acde0",
        "efe80418b9436907",
    )
    assert (data.classes[0], data.classes[48], data.classes[99]) == ("apple", "motorcycle", "worm")


def test_too_many_a_class_names_the_data_set_and_the_counts():
    with pytest.raises(ValueError, match=r"asked for 31 .* train split of digits .* only 30 "):
        load_images("digits", train_per_class=31)


@pytest.mark.parametrize("argument", ["train_per_class", "test_per_class", "image_size"])
@pytest.mark.parametrize("value", [0, -1, 2.5, True, "3"])
def test_counts_must_be_positive_whole_numbers(argument, value):
    with pytest.raises((TypeError, ValueError), match=argument.split("_")[0] + ".* must be"):
        load_images("digits", **{argument: value})


def test_a_sample_is_refused_where_the_full_set_is_required(root, sample):
    sample("cifar100", 1, 1).parquet(root / "cifar100")
    for _ in ("decoded", "cached"):
        with pytest.raises(ValueError, match=r"sample of CIFAR-100.* 100 train .* 50,000.*fetch"):
            load_images("cifar100", require_full=True)


def test_the_full_set_is_accepted(root, sample, monkeypatch):
    sample(train=3, test=2).parquet(root / "cifar10")
    monkeypatch.setitem(PUBLISHED["cifar10"].per_class, "train", 3)
    monkeypatch.setitem(PUBLISHED["cifar10"].per_class, "test", 2)
    assert len(load_images("cifar10", train_per_class=1, require_full=True).train) == 10


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("CIFAR-10", "cifar10"),
        ("cifar_100", "cifar100"),
        ("Tiny ImageNet", "tiny_imagenet"),
        ("tiny-imagenet-200", "tiny_imagenet"),
        ("CIFAR-10-C", "cifar10_c"),
        (" Digits", "digits"),
        ("My-Birds", "My-Birds"),
    ],
)
def test_spellings(text, name):
    assert dataset_name(text) == name
