# Search configs beside this file, each with `model: models:/NAME@ALIAS`.
watch: []
budget: 4h
