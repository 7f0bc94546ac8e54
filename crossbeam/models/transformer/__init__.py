"""The transformer that GPT, Llama, BERT and ViT share. A config can replace any of its parts."""
