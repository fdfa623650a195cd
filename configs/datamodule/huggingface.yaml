source: huggingface
