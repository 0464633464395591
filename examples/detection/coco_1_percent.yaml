# ReCon on 1% of COCO's training images, doubled.
seed_everything: 0
trainer:
  max_epochs: 6
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: fasterrcnn_resnet50_fpn
    pretrained_detector: false # The published weights were trained on all of COCO.
    optimizer: sgd
    learning_rate: 0.02 # For a total batch size of 16.
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/coco
    expansion: 2
    train_fraction: 0.01
    batch_size: 16
    num_workers: 8
