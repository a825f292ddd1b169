# The whole study on scikit-learn's digits, with nothing to download.
description: narrow networks on 8 × 8 digits
caveat: >-
  Digits show the machinery, and are too easy to show much about accuracy. For results on real
  images, run the laptop profile.

seeds: 0
training:
  epochs: 30
  batch_size: 100
  learning_rate: 0.03

datasets:
  digits:
    models:
      resnet18: {width: 8, seeds: 0-4}  # the fewest that give a finding
      vgg19: {width: 8, epochs: 70, learning_rate: 0.02, schedule: cosine}
      vit: {width: 32, epochs: 30, batch_size: 50, learning_rate: 0.1}

measures:
  sam_sharpness: {draws: 8}
  corruption_accuracy: {examples: 100}
  hessian_top_eigenvalue: {examples: 100}
  hessian_trace: {examples: 100, draws: 4}
  adaptive_sharpness: {examples: 100, draws: 8}
  adaptive_sharpness_worst: {examples: 100, steps: 4}
  adversarial_accuracy: {examples: 100, steps: 5}
  input_jacobian_norm: {examples: 100}
  boundary_crossings: {pairs: 64, points: 32}
  landscape: {examples: 100, points: 11}

toy_objectives:
  seeds: 0-1
  points: 128
  epochs: 1000
  draws: 32
  max_epochs: 100000
hyperparameter_grid:
  seeds: 0
  batch_sizes: [100, 150]
  learning_rates: [0.01, 0.03]
rho_sweep:
  seeds: 0-2
  radii: [0, 0.005, 0.05, 0.25, 0.5]
random_labels:
  seeds: 0-2
  shares: [0, 0.2, 0.6, 1]
  epochs: 40
decision_boundaries:
  seeds: 0-2
controls:
  seeds: 0
  common_loss: 0.4
conventions:
  seeds: 0

minima:
  seeds: 10-12
  datasets:
    digits:
      train_per_class: 10
      test_per_class: 30
      models:
        resnet18: {width: 8, epochs: 400, batch_size: 50, learning_rate: 0.03}
  loss_checks: 8
  long_epochs: 60
  radii: [0.02, 0.1]
  learning_rates: [0.03, 0.1]
  batch_sizes: [25, 50]
  widths: [8]
  measures:
    sam_sharpness: {draws: 8}
    hessian_top_eigenvalue: {tolerance: 0.05}
    hessian_trace: {draws: 3}
    gauss_newton_trace: {tolerance: 0.1}
    adaptive_sharpness: {draws: 8}
    adaptive_sharpness_worst: {steps: 4}
    corruption_accuracy: {examples: 100}
    adversarial_accuracy: {examples: 100, steps: 5}
    boundary_crossings: {pairs: 64, points: 32}

curves:
  epochs: 60

full_scale:
  datasets:
    digits:
      train_per_class: 20
      test_per_class: 30
      models:
        resnet18: {width: 8, epochs: 40, batch_size: 100, learning_rate: 0.03, sam_batch_norm: both_passes}
  measures:
    gauss_newton_trace: {tolerance: 0.1}
    corruption_accuracy: {examples: 100}
