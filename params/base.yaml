# Every default. Each profile lies on this file, and `null` in a profile comes back to it.
# docs/profiles.md describes the shared keys.
description: ""
caveat: ""
shipped: false
plugins: []
notebooks: []
seeds: 0
also_measure: []
checkpoint_seconds: 60

training:
  conditions: [baseline, sam, augment, augment_sam, weight_decay, weight_decay_sam]
  epochs: 100
  batch_size: 256
  learning_rate: 0.001
  momentum: 0.9
  schedule: constant
  optimiser: sgd
  criterion: plain
  criterion_options: {}
  weight_decay: 0.0005  # these two apply only in conditions that `use` them
  rho: 0.05
  adaptive: false
  sam_batch_norm: first_pass
  precision: float32
  compile: false

# The colours are Okabe and Ito's, which are safe for colour-blind readers, and the markers repeat
# the distinction for print.
conditions:
  baseline: {label: Baseline, colour: "#000000", marker: o}
  sam: {label: SAM, use: [rho], colour: "#0072B2", marker: s}
  augment: {label: Augment, set: {augment: true}, colour: "#E69F00", marker: ^}
  augment_sam: {label: Augment + SAM, set: {augment: true}, use: [rho], colour: "#D55E00", marker: D}
  weight_decay: {label: Weight decay, use: [weight_decay], colour: "#009E73", marker: v}
  weight_decay_sam: {label: Weight decay + SAM, use: [weight_decay, rho], colour: "#CC79A7", marker: P}

  # The push on flatness, in `minima`.
  flatter:
    label: Flatter
    set: {criterion: fam, criterion_options: {strength: 4}}
    colour: "#56B4E9"
    marker: <
  augment_flatter:
    label: Augment + flatter
    set: {augment: true, criterion: fam, criterion_options: {strength: 1}}
    control: augment
    colour: "#882255"
    marker: ">"

# These lie under a section's own `measures` too.
measures:
  hessian_top_eigenvalue: {tolerance: 0.001}  # part of the keys of stored results

slurm:
  gpus: 0
  cpus: 1
  minutes: 240
  concurrency: 64
  pack_minutes: 60  # small runs share a task, without a GPU, up to this long

# The sections. Each also takes `seeds`, and without them has the main table's.
# A setting has the type of its default, so write a real number here with its point, and without an
# exponent. It may be 0, or an empty list, only where its default is or holds that.

toy_objectives:
  points: 10000  # in the training set
  epochs: 100000
  draws: 1000  # of the sharpness measure
  radii: [0.0005, 0.005, 0.05, 0.5]  # at which sharpness is measured
  target_losses: [50.0]  # at which the objectives are compared
  standardised_target_losses: [0.5]  # the same, where each objective's values have unit variance
  max_epochs: 1000000  # to reach a target

hyperparameter_grid:
  models: [resnet18]  # of the first data set
  batch_sizes: [128, 256]
  learning_rates: [0.001, 0.01]

rho_sweep:
  radii: [0.0, 0.0025, 0.005, 0.025, 0.05, 0.25, 0.5]  # SAM's; `curvature` measures the same runs

random_labels:
  shares: [0.0, 0.2, 0.4, 0.6, 0.8, 1.0]  # of the labels that are drawn at random
  noise_seed: 0  # of that draw
  epochs: null  # a whole number; null takes the main table's

augmented_sharpness: {}

landscapes:
  seeds: 0  # only the first is drawn
  every_pair: false  # false draws only the main table's data set and model

decision_boundaries:
  factors: [0.1, 0.3, 0.5, 0.7, 0.9]  # the inner circle's radius over the outer's
  epochs: 300

curvature:
  rescale: 10.0  # the factor of a change of weights that leaves the function as it is

controls:  # its `seeds` are for the two controls that train again
  common_loss: 0.5  # above every condition's final loss, and below the log of the number of classes
  pgd_radii: [1, 2, 8]  # of the attack, in 255ths

conventions: {}

minima:
  datasets: {}  # its own. Every pair takes the conditions, and the main one the arms below too
  measures: {}  # in place of the profile's. A subset has another loss: save time by fewer draws
  rungs: [0.3, 0.1, 0.03, 0.01]  # the training losses at which runs are compared
  fitted: 0.99  # the training accuracy of a minimum
  loss_checks: 32  # in the epoch that crosses a rung; with 8, the logits' scale fell under 0.9
  push: [flatter, augment_flatter]  # arm `push`: conditions that add flatness to the loss
  long_epochs: 220  # arm `long`: the baseline for as long as augmentation needs
  radii: [0.02, 0.1]  # arm `radius`: SAM's, beside that of `training`
  shares: [0.4, 1.0]  # arm `noise`: of the labels that are drawn at random
  learning_rates: [0.003, 0.01, 0.03]  # arm `grid`: the baseline over these three
  batch_sizes: [32, 64, 128]
  widths: [8, 16]

curves:  # on the first task of `minima`, and with its seeds unless it has its own
  epochs: null  # a whole number; null keeps the task's
  rungs: [1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001]  # the training losses at which runs are measured
  grid_rungs: [0.1, 0.03, 0.01]  # those of the arm `grid`, whose settings are `minima`'s
  loss: 0.01  # the rung at which the claims about equal loss are judged
  uncertainty: 0.05  # and the level for those about equal confidence

equal_loss:  # on the same task, down to the last rung of `minima`
  conditions: []  # trained with their controls; none shows the paper's six
  epochs: null  # null keeps the task's; with those of `curves`, the two share their runs

full_scale:
  seeds: 0
  datasets: {}  # its own
  measures: {}  # in place of the profile's
  rungs: [1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001]  # the training losses at which runs are measured
  loss_checks: 1  # in an epoch
  conditions: [baseline, augment_sam, augment, sam, weight_decay_sam, weight_decay]  # in this order
  train: true  # false shows only the runs that are shipped

findings: {}
