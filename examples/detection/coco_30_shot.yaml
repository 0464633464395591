# ReCon on 30 objects of each COCO class. The paper trains YOLOX-S on a fixed list; this samples one for FCOS.
seed_everything: 0
trainer:
  max_epochs: 100
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: fcos_resnet50_fpn
    pretrained_detector: false # The published weights were trained on all of COCO.
    optimizer: sgd
    learning_rate: 0.01 # For a total batch size of 16.
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/coco
    expansion: 2
    shots: 30
    batch_size: 16
    num_workers: 8
