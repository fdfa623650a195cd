source: huggingface
path: HuggingFaceFW/fineweb-edu
config: sample-10BT
val_split: null
test_split: null
