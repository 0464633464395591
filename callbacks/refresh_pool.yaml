# lightning-synth fit -c run.yaml -c callbacks/refresh_pool.yaml
trainer:
  callbacks+:
    - class_path: lightning_synth.callbacks.RefreshPool
      init_args:
        fraction: 0.25
        every_n_epochs: 1
        policy: oldest # Or hardest.
