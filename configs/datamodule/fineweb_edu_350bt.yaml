# A sample of about 350B GPT-2 tokens.
defaults:
  - fineweb_edu

config: sample-350BT
