source: huggingface
path: Salesforce/wikitext
config: wikitext-2-raw-v1
rows: wikitext
