# ReCon on Pascal VOC 2007 + 2012, scored on the 2007 test set.
seed_everything: 0
trainer:
  max_epochs: 12
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: fasterrcnn_resnet50_fpn
    pretrained_detector: false # As in the paper, only the backbone is pretrained.
    optimizer: sgd
    learning_rate: 0.02 # For a total batch size of 16.
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/VOCdevkit
    expansion: 2
    annotations:
      train:
        - VOC2007/ImageSets/Main/trainval.txt
        - VOC2012/ImageSets/Main/trainval.txt
      val: VOC2007/ImageSets/Main/test.txt
    batch_size: 16
    num_workers: 8
