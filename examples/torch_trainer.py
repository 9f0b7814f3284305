"""Hugging Face's Trainer on tntcomm. It refuses the backend's name, but uses a group that runs.

tntcomm run -n 2 examples/torch_trainer.py
"""

import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import tntcomm.torch  # noqa: F401


def main() -> None:
    dist.init_process_group("tntcomm")  # before TrainingArguments, which would start Gloo
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropouts = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    texts = (torch.arange(8) + torch.arange(24)[:, None]).tolist()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            per_device_train_batch_size=24 // dist.get_world_size(),
            max_steps=30,
            learning_rate=0.02,
            save_strategy="no",
            disable_tqdm=True,
        )
        dataset = [{"input_ids": text, "labels": text} for text in texts]
        loss = Trainer(model, arguments, train_dataset=dataset).train().training_loss
    if dist.get_rank() == 0:
        print(f"{dist.get_backend()}: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
