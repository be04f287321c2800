"""A random model of Qwen3-0.6B's shape, and problems of GSM8K's lengths in its made-up words. Neither is downloaded."""

import random
import subprocess
import sys
from functools import cache
from tempfile import TemporaryDirectory

RANDOM = "random-qwen3-0.6b"
WORDS = 151_936
SHAPE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
TEMPLATE = "{% for m in messages %}w2 {{ m.content }} <end> {% endfor %}{% if add_generation_prompt %}w3{% endif %}"


@cache
def folder() -> TemporaryDirectory[str]:
    """Written by another process, whose memory no job inherits."""
    made = TemporaryDirectory()
    subprocess.run([sys.executable, __file__, made.name], check=True, capture_output=True)
    return made


def problems() -> list[dict[str, str]]:
    """A prompt then has about 90 tokens, and 690 with four examples."""
    rng = random.Random(0)

    def words(about: int) -> str:
        return " ".join(f"w{rng.randrange(4, WORDS)}" for _ in range(about + rng.randint(-20, 20)))

    return [{"question": words(87), "answer": words(59)} for _ in range(200)]


def save(path: str) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {"<end>": 0} | {f"w{number}": number for number in range(1, WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options = {"eos_token": "<end>", "pad_token": "<end>", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **options).save_pretrained(path)
    torch.manual_seed(0)
    config = transformers.Qwen3Config(vocab_size=WORDS, tie_word_embeddings=True, eos_token_id=0, **SHAPE)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(path)


if __name__ == "__main__":
    save(sys.argv[1])
