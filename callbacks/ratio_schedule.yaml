# lightning-synth fit -c run.yaml -c callbacks/ratio_schedule.yaml
trainer:
  callbacks+:
    - class_path: lightning_synth.callbacks.RatioSchedule
      init_args:
        schedule: linear # Or cosine, or steps such as {-2: 0} for only real images in the last two epochs.
        start: 0.5
        end: 0.0
