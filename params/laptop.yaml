# Subsets of the real data sets and narrow networks, in float32. Training them all takes days on two cores.
# Each model's subset, epochs and rate were chosen so that its baseline (at seed 100) fits its
# training set in about two minutes. No measure of sharpness or test accuracy entered that choice.
description: mostly narrow networks on subsets of real images
caveat: >-
  Outside the section at full scale, every network trains on a small part of its data set. Outside
  the study of minima too, the networks are an eighth of the paper's width (the ViT a sixteenth),
  and augmented runs do not fit their training set. Tiny ImageNet is scaled to 32 pixels and trained
  from scratch, where the paper starts from ImageNet weights. With five to ten images a class, the
  runs on Tiny ImageNet, and VGG-19 and the ViT on CIFAR-100, say little about generalisation. The
  CIFAR-100 subsets hold one image under two labels, so the best possible fit gets one wrong.

shipped: true
seeds: 0-1
training:
  epochs: 30
  batch_size: 64
  learning_rate: 0.01

datasets:
  cifar10:
    train_per_class: 300
    test_per_class: 200
    models:
      resnet18: {width: 8, seeds: 0-9}
      vgg19: {width: 8, epochs: 45, schedule: cosine}
      vit: {width: 32, train_per_class: 100, epochs: 50, batch_size: 32, learning_rate: 0.03, schedule: cosine}
  cifar100:
    train_per_class: 10
    test_per_class: 20
    models:
      resnet18: {width: 8, train_per_class: 30, epochs: 35, learning_rate: 0.1, schedule: cosine}
      vgg19: {width: 8, epochs: 130, learning_rate: 0.03, schedule: cosine}
      vit: {width: 32, epochs: 55, batch_size: 32, learning_rate: 0.03, schedule: cosine}
  tiny_imagenet:
    train_per_class: 10
    test_per_class: 10
    image_size: 32
    models:
      resnet18: {width: 8, epochs: 40, learning_rate: 0.1, schedule: cosine}
      vgg19: {width: 8, train_per_class: 5, epochs: 150, learning_rate: 0.03, schedule: cosine}

measures:
  sam_sharpness: {examples: 500}
  corruption_accuracy: {examples: 500}
  hessian_top_eigenvalue: {examples: 500}
  hessian_trace: {examples: 500, draws: 16}
  adaptive_sharpness: {examples: 500, draws: 32}
  adaptive_sharpness_worst: {examples: 500}
  adversarial_accuracy: {examples: 500}
  input_jacobian_norm: {examples: 500}
  landscape: {examples: 500, points: 21}

toy_objectives:
  seeds: 0-9
  points: 128  # on 1,000, Rosenbrock's loss is still above 130 after 68,000 epochs
  epochs: 10000
  draws: 1000
  max_epochs: 200000
hyperparameter_grid:
  seeds: 0-2
  batch_sizes: [64, 128]
  learning_rates: [0.01, 0.03]
rho_sweep:
  seeds: 0-2
random_labels:
  seeds: 0-2
  epochs: 50
decision_boundaries:
  seeds: 0-19
controls:
  common_loss: 1.4  # augmented runs end near 1.0, and up to 1.2
conventions:
  seeds: 0-1

# Minima at equal loss. These settings were fixed before any run at these seeds.
plugins: [../notebooks/parts/names.py]
minima:
  seeds: 10-19
  datasets:
    cifar10:
      train_per_class: 200
      image_size: 16
      padding: 2
      models:
        # Over this short a run, 7e-3 shrinks the weights by 9%, as the paper's decay does over its own.
        resnet18: {width: 16, epochs: 800, batch_size: 64, learning_rate: 0.003, weight_decay: 7e-3}
    names:
      models:
        causal_transformer: {width: 64, epochs: 800, batch_size: 64, learning_rate: 0.02}
  measures:
    sam_sharpness: {draws: 32}
    hessian_trace: {draws: 16}
    adaptive_sharpness: {draws: 32}

# Every comparison in one set-up. The runs of `curves` are the controls in `equal_loss`.
curves:
  seeds: 10-14
  epochs: 250
equal_loss:
  seeds: 10-14
  epochs: 250

# The paper's own network on all of CIFAR-10, as `paper` trains it. It is too large to train here,
# so the seeds that are not shipped are passed over.
full_scale:
  train: false
  seeds: 0-9
  measures:
    corruption_accuracy: {examples: 2000}
  datasets:
    cifar10:
      require_full: true
      models:
        resnet18:
          width: 64
          epochs: 100
          batch_size: 256
          learning_rate: 0.001
          momentum: 0.9
          rho: 0.05
          sam_batch_norm: both_passes
          precision: bfloat16
          compile: true
