# For facts and code, where repeating is often right.
tiller_preset: 1
temperature: 0.3
top_p: 0.9
