# Runs on a CPU with no download, on the scenes that `lightning-synth demo` writes.
seed_everything: 0
trainer:
  max_epochs: 40
  check_val_every_n_epoch: 10
  log_every_n_steps: 15
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: tiny
    learning_rate: 0.005
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: demo/detection
    generator:
      class_path: lightning_synth.miniature.recon
    expansion: 3
    batch_size: 16
    pool_dir: demo/synth_pool
