"""Tiny Hugging Face models with random weights, saved as a user's folder would be."""

import numpy as np
import torch
import transformers

WORDS = [
    "the",
    "film",
    "was",
    "good",
    "bad",
    "very",
    "not",
    "a",
    "plot",
    "dull",
    "play",
    "##ful",
    "##ing",
    "query",
    ":",
]
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def sentences(count):
    generator = np.random.default_rng(0)
    words = [*WORDS[:11], "playful", "playing"]
    return [" ".join(generator.choice(words, generator.integers(2, 14))) for _ in range(count)]


def save_bert(folder, kind, names=("NEG", "POS")):
    torch.manual_seed(0)
    vocabulary = {
        word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    }
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, model_max_length=24)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        max_position_embeddings=24,
        id2label=dict(enumerate(names)),
        initializer_range=0.2,
        **SIZES,
    )
    model = getattr(transformers, kind)(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_sentence_model(folder):
    """With everything that plain mean pooling would get wrong."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_bert(folder / "bert", "BertModel")
    model = SentenceTransformer(
        modules=[
            modules.Transformer(str(folder / "bert"), max_seq_length=10),
            modules.Pooling(32, pooling_mode="max", include_prompt=False),
            modules.Dense(32, 12),
            modules.Normalize(),
        ],
        prompts={"query": "query: "},
        default_prompt_name="query",
        device="cpu",
    )
    model.save(str(folder), create_model_card=False)
    return model


def save_vit(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
