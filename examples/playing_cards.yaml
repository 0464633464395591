# A small FCOS on a pretrained ResNet-18, on 36 images of playing cards. docs/results.md has the source and the command.
seed_everything: 0
trainer:
  max_steps: 700
  check_val_every_n_epoch: 35
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: tiny
    model_options: {backbone: resnet18.a1_in1k, min_size: 96, max_size: 128}
    learning_rate: 0.002
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/playing_cards
    train_fraction: 0.122
    expansion: 1
    paste: true
    max_size: 128
    batch_size: 8
    pool_dir: demo/synth_pool
