# GeoDiffusion generates a new image from each image's boxes, and a detector checks the result.
# Its code's license is MIT. It is a fine-tune of Stable Diffusion, whose weights are under CreativeML Open RAIL-M.
seed_everything: 0
trainer:
  max_epochs: 6
model:
  class_path: lightning_synth.tasks.DetectionTask
  init_args:
    model: fasterrcnn_resnet50_fpn
data:
  class_path: lightning_synth.SyntheticCocoDataModule
  init_args:
    root: data/coco
    generator:
      class_path: Checked
      init_args:
        generator:
          class_path: GeoDiffusion
          init_args:
            model: KaiChen1998/geodiffusion-coco-stuff-512x512
