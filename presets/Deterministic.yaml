# Always the likeliest token.
tiller_preset: 1
do_sample: false
