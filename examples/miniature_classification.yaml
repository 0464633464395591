# Runs on a CPU with no download, on the boots that `lightning-synth demo --task classification` writes.
seed_everything: 0
trainer:
  max_epochs: 48
  check_val_every_n_epoch: 12
  log_every_n_steps: 21
model:
  class_path: lightning_synth.tasks.ClassificationTask
  init_args:
    model: tiny
    learning_rate: 0.005
data:
  class_path: lightning_synth.BOBFewShotDataModule
  init_args:
    root: demo/classification
    generator:
      class_path: lightning_synth.miniature.bob
    shots: 5
    descriptor: boot
    image_size: 32
    batch_size: 30
    pool_dir: demo/synth_pool
