# BOB on a long-tailed subset of CUB-200. `root` contains train/<class>/ and test/<class>/.
seed_everything: 0
trainer:
  max_epochs: 40
model:
  class_path: lightning_synth.tasks.ClassificationTask
  init_args:
    model: resnet50.a1_in1k
    real_weight: 0.5
    probe: false # A randomly initialized head, as in the paper.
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
    imbalance: 100 # The paper also uses 50 and 10.
    images_per_class: 200
    top_up: true
    batch_size: 64
    num_workers: 8
