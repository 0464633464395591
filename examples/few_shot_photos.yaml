# Five real images per class, and a linear probe on frozen DINOv2. It trains on a CPU. docs/results.md has the source.
seed_everything: 0
trainer:
  max_steps: 100
  check_val_every_n_epoch: null
  val_check_interval: 100
model:
  class_path: lightning_synth.tasks.ClassificationTask
  init_args:
    model: facebook/dinov2-small
    freeze_backbone: true
data:
  class_path: lightning_synth.BOBFewShotDataModule
  init_args:
    root: data/grocery_fruit_28
    descriptor: fruit
    shots: 5
    images_per_class: 0 # With a GPU, set this to 100 to add BOB's images.
    image_size: 154
    batch_size: 8
