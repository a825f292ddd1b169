# The paper's protocol in full. It needs GPUs and the whole data sets; a sample is refused.
description: the paper's full protocol
caveat: >-
  The paper's learning rate and batch size for Tiny ImageNet, and its target losses for the toy
  objectives, are unknown to us: we use CIFAR-10's rate and batch, and targets of our own.

seeds: 0-9
training:
  epochs: 100
  batch_size: 256
  learning_rate: 0.001
  momentum: 0.9
  weight_decay: 5e-4
  rho: 0.05
  sam_batch_norm: both_passes  # as the released code does

datasets:
  cifar10:
    require_full: true
    models:
      resnet18: {width: 64}
      vgg19: {width: 64}
      vit: {width: 512}
  cifar100:
    require_full: true
    models:  # the released code steps its cosine schedule at each batch
      resnet18: {width: 64, learning_rate: 0.01, schedule: cosine_per_batch}
      vgg19: {width: 64, learning_rate: 0.01, schedule: cosine_per_batch}
      vit: {width: 512, learning_rate: 0.01, schedule: cosine_per_batch}
  tiny_imagenet:
    require_full: true
    models:
      resnet18: {pretrained: imagenet}
      vgg19: {pretrained: imagenet}

toy_objectives:
  points: 10000
  epochs: 100000
  draws: 1000
  radii: [0.0005, 0.005, 0.05, 0.5]
  target_losses: [50]
  standardised_target_losses: [0.5]
  max_epochs: 1000000
hyperparameter_grid:
  models: [resnet18, vgg19]
  batch_sizes: [128, 256]
  learning_rates: [0.001, 0.01]
rho_sweep:
  radii: [0, 0.0025, 0.005, 0.025, 0.05, 0.25, 0.5]
random_labels:
  shares: [0, 0.2, 0.4, 0.6, 0.8, 1]
landscapes:
  seeds: 0
  every_pair: true
decision_boundaries:
  seeds: 0-99
controls:
  common_loss: 0.3
minima:  # ours, not the paper's
  seeds: 10-19
  datasets:
    cifar10:
      require_full: true
      models:
        resnet18: {width: 64, epochs: 800, sam_batch_norm: first_pass}
  learning_rates: [0.001, 0.003, 0.01]
  batch_sizes: [128, 256, 512]
  widths: [32, 64]
curves:
  seeds: 10-14
  epochs: 250
equal_loss:
  seeds: 10-14
  epochs: 250
full_scale:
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

slurm:
  gpus: 1
  cpus: 2
  memory_gb: 32
  minutes: 720
