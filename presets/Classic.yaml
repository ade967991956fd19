# The repetition penalty and top-p that older apps use.
tiller_preset: 1
temperature: 0.7
top_p: 0.9
top_k: 40
repetition_penalty: 1.15
