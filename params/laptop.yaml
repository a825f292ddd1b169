# Subsets of the real data sets and narrow networks, sized for a night on two cores in float32.
description: narrow networks on subsets of real images
caveat: >-
  The networks are an eighth of the paper's width, and train for fewer epochs on a small part of
  each data set. Tiny ImageNet is scaled to 32 pixels and trained from scratch, where the paper
  starts from ImageNet weights. Augmented runs do not fit their training set in this budget.

seeds: 0-1
training:
  epochs: 30
  batch_size: 64
  learning_rate: 0.01

datasets:
  cifar10:
    train_per_class: 400
    test_per_class: 200
    models:
      resnet18: {width: 8, seeds: 0-9}
      vgg19: {width: 8, schedule: cosine}
      vit: {width: 32, schedule: cosine}
  cifar100:
    train_per_class: 20
    test_per_class: 20
    models:
      resnet18: {width: 8, schedule: cosine}
      vgg19: {width: 8, schedule: cosine}
      vit: {width: 32, schedule: cosine}
  tiny_imagenet:
    train_per_class: 10
    test_per_class: 10
    image_size: 32
    models:
      resnet18: {width: 8, schedule: cosine}
      vgg19: {width: 8, schedule: cosine}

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
  seeds: 0-2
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
  epochs: 60
decision_boundaries:
  seeds: 0-19
controls:
  common_loss: 1.2
conventions:
  seeds: 0-1
