# The claims: each follows "the claim that".
claims:
  C1: equal minima differ in curvature
  C2: a fit's sharpness follows curvature
  C3: after equal epochs, regularised runs are sharper
  C4: after equal epochs, regularised runs are better
  C5: SAM does not always flatten
  C6: random labels sharpen
  C7: augmented runs are sharper on any data
  C8: regularised runs are sharper and better on other tasks
  C9: no one range of sharpness is best
  C10: closer classes sharpen
  C11: regularised runs are sharper at equal loss, early in training
  C12: SAM is more accurate at equal compute
  C13: after equal epochs, regularised runs have the higher Hessian trace
  C14: SAM lowers the worst loss nearby
  C15: regularised minima withstand PGD better
  C16: regularised minima hold more complex functions
  C17: at equal loss, regularised minima are sharper
  C18: at equal loss, regularised minima are more accurate
  C19: flattening a minimum makes it more accurate
  C20: sharper minima have a wider gap
  C21: at equal loss, SAM's radius sharpens
  C22: at equal loss, random labels sharpen
  C23: at equal confidence, regularised runs are sharper
  C24: at equal confidence, regularised runs have the higher trace
  C25: at equal loss, random labels raise the trace
  C26: at equal loss, a higher trace goes with a wider gap
  C27: random labels give more boundary crossings

# A reader's names for columns and values. Models, data sets, measures and conditions have their
# labels where they are declared.
labels:
  hyperparameter_grid: Batch size and learning rate
  rho_sweep: SAM's radius
  augmented_sharpness: Augmented or standard data
  minima_push: The flatness penalty
  minima_sweeps: The sweeps at equal loss
  minima_grid: Sharpness and the gap
  long against baseline: Long against Baseline
  long without its scale: Long against Baseline, scale out
  augment against long without its scale: Augment against long, scale out
  sam against long without its scale: SAM against long, scale out
  on augmented data: On augmented data
  at equal augmented loss: At equal augmented loss
  augment against long: Augment against long
  weight_decay against long: Weight decay against long
  sam against long: SAM against long
  augment_sam against long: Augment + SAM against long
  weight_decay_sam against long: Weight decay + SAM against long
  cosine: Cosine schedule
  cosine_per_batch: Cosine at each batch
  three_hump_camel: Three-hump camel
  id: ID
  dataset: Data set
  test_accuracy: Test accuracy
  disagreement: Disagreement
  hessian_trace_exact: Exact Hessian trace
  pooled_low: Pooled, low
  pooled_high: Pooled, high
  within_low: Within, low
  within_high: Within, high
  rho: SAM's ρ
  label_noise: Random labels
  learning_rate: Learning rate
  batch_size: Batch size
  width: Width
  generalisation_gap: Gap (points)
  relative_flatness_summed: Relative flatness (summed)
  relative_flatness_centred: Relative flatness (centred)
  loss_unscaled: Loss before scaling
  loss_true_labels: Loss, true labels
  fisher_rao_true_labels: Fisher-Rao, true labels
patterns:
  adversarial_accuracy_(\d+): PGD at \1/255
  adversarial_accuracy_margin_(\d+): Margin PGD at \1/255
  sam_sharpness_at_(.+): ρ = \1
  rho=(.+): ρ = \1
  label_noise=1: All labels random
  label_noise=(.+): Random labels \1

# The paper's three measures of sharpness; and each of reliability, with its better direction.
sharpness: [fisher_rao, sam_sharpness, relative_flatness]
reliability: {test_accuracy: 1, ece: -1, corruption_accuracy: 1, disagreement: -1}

# The smallest effect that matters: a ratio of 1.25, two points, or 0.2 of a rank correlation.
smallest: {ratio: 1.25, difference: 0.02, corruption_accuracy: 2, generalisation_gap: 2, correlation: 0.2}
# The measures whose effects are told in percentage points, and how many points their unit is.
points: {test_accuracy: 100, train_accuracy: 100, adversarial_accuracy: 100, ece: 100, disagreement: 100,
  corruption_accuracy: 1, generalisation_gap: 1}

# The sections that the manuscript needs. With any missing, or changed, the PDF is a results report.
manuscript: [toy_objectives, training, hyperparameter_grid, rho_sweep, random_labels, augmented_sharpness,
  landscapes, decision_boundaries, curvature, controls, conventions, minima, minima_push, minima_sweeps,
  minima_grid, curves, equal_loss, full_scale, other_tasks, confidence, findings]
