# The miniature on 30 images of BCCD, a domain outside its training data. docs/results.md has the commands.
seed_everything: 0
trainer:
  max_steps: 300
  check_val_every_n_epoch: 25
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: tiny
    model_options: {min_size: 96, max_size: 128, detections_per_img: 50}
    learning_rate: 0.005
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/bccd
    generator:
      class_path: lightning_synth.miniature.recon
      init_args:
        resolution: 128
    train_fraction: 0.146
    expansion: 3
    max_size: 128
    batch_size: 8
    pool_dir: demo/synth_pool
