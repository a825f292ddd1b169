# The least that exercises each cell of each notebook. For tests: its numbers mean nothing.
description: a test of the machinery on digits
caveat: These runs are too small to mean anything. Run the quick or the laptop profile.

seeds: 0
training:
  epochs: 4
  batch_size: 25
  learning_rate: 0.03

datasets:
  digits:
    train_per_class: 5
    test_per_class: 5
    models:
      resnet18: {width: 4, seeds: 0-1}
      vgg19: {width: 4}
      vit: {width: 16}

measures:
  sam_sharpness: {draws: 3}
  corruption_accuracy: {examples: 10}
  hessian_top_eigenvalue: {examples: 10, max_iterations: 3}
  hessian_trace: {examples: 10, draws: 2}
  adaptive_sharpness: {draws: 3}
  adaptive_sharpness_worst: {examples: 10, steps: 2}
  adversarial_accuracy: {examples: 10, steps: 2}
  input_jacobian_norm: {examples: 10}
  boundary_crossings: {pairs: 8, points: 8}
  landscape: {examples: 10, points: 5}

toy_objectives:
  seeds: 0-1
  points: 32
  epochs: 10
  draws: 3
  radii: [0.005, 0.05]
  standardised_target_losses: [0.9]
  max_epochs: 20
hyperparameter_grid:
  seeds: 0
  batch_sizes: [25, 50]
  learning_rates: [0.03]
rho_sweep:
  radii: [0, 0.005, 0.05]
random_labels:
  shares: [0, 0.5, 1]
decision_boundaries:
  factors: [0.2, 0.5, 0.8]
  epochs: 3
controls:
  seeds: 0
  common_loss: 2.25
conventions:
  seeds: 0

minima:
  seeds: 0-1
  datasets: &tiny
    digits:
      train_per_class: 2
      test_per_class: 2
      models:
        mlp: {width: 16, epochs: 60, batch_size: 10, learning_rate: 0.1}
  rungs: [2, 1.5]
  fitted: 0.2
  long_epochs: 20
  radii: [0.02]
  shares: [1]
  learning_rates: [0.05, 0.1]
  batch_sizes: [10]
  widths: [16]
  measures:
    sam_sharpness: {draws: 2}
    hessian_top_eigenvalue: {max_iterations: 2}
    hessian_trace: {draws: 2}
    gauss_newton_trace: {tolerance: 0.3}
    adaptive_sharpness: {draws: 2}
    adaptive_sharpness_worst: {steps: 1}
    corruption_accuracy: {examples: 10}
    adversarial_accuracy: {steps: 1}
    boundary_crossings: {pairs: 8, points: 8}

curves:
  epochs: 30
  rungs: [2, 1.5, 1]
  grid_rungs: [2, 1.5]
  loss: 1.5
  uncertainty: 0.85
equal_loss:
  epochs: 30

full_scale:
  datasets: *tiny
  rungs: [2, 1.5]
  measures:
    gauss_newton_trace: {tolerance: 0.3}
    corruption_accuracy: {examples: 10}
