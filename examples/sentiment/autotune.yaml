# A text model from the hub. Save a few thousand of your own rows beside this file: a column of
# text, and perhaps `label`, with POSITIVE and NEGATIVE or 1 and 0.
name: sentiment
model: hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
data: reviews.csv
limits: {p99_ms: 30}
