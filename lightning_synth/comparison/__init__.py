"""Measuring whether synthetic images help: the arms, runs and scores of `lightning-synth compare`."""
