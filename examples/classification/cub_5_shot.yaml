# BOB on CUB-200 at 5 shots. `root` contains train/<class>/ and test/<class>/.
seed_everything: 0
trainer:
  max_epochs: 40
model:
  class_path: lightning_synth.tasks.ClassificationTask
  init_args:
    model: openai/clip-vit-base-patch16
    real_weight: 0.8
data:
  class_path: lightning_synth.BOBFewShotDataModule
  init_args:
    root: data/cub
    generator:
      class_path: lightning_synth.BOB
      init_args:
        captioner: Qwen/Qwen2.5-VL-7B-Instruct # The paper's captioner, which needs a 24 GB GPU.
        check: false # The paper trains on every generated image.
    descriptor: bird
    shots: 5
    images_per_class: 100
    batch_size: 64
    num_workers: 8
