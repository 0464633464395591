# ReCon on all of COCO: one synthetic image for each image with 3 to 8 objects.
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
    min_objects: 3
    max_objects: 8
    batch_size: 16
    num_workers: 8
