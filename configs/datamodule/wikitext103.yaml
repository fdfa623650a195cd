source: huggingface
path: Salesforce/wikitext
config: wikitext-103-raw-v1
rows: wikitext
