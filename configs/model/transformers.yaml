# Any causal model of `transformers`. Further keys replace those of its config.json.
_target_: baton.models.transformers_model.CausalModel
name: null  # a Hub id or a folder; null takes init_from's
