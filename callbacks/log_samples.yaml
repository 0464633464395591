# lightning-synth fit -c run.yaml -c callbacks/log_samples.yaml
trainer:
  callbacks+:
    - class_path: lightning_synth.callbacks.LogSamples
      init_args:
        sources: 8
        variants: 2
