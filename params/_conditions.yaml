# The conditions that every profile has. A profile's `conditions` add to these, or change them.
# `use` takes a strength from the profile's `training`. The colours are Okabe and Ito's, which are
# safe for colour-blind readers, and the markers repeat the distinction for print.
standard: [baseline, sam, augment, augment_sam, weight_decay, weight_decay_sam]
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
