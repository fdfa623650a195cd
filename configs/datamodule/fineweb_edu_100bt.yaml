# A sample of about 100B GPT-2 tokens.
defaults:
  - fineweb_edu

config: sample-100BT
