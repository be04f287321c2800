"""The peer where TRL is not installed: transformers' `generate`, and a training pass on padded rows."""

import json
from pathlib import Path

import torch
import transformers
from clock import Clock
from job import Job, Step
from workloads import noise


def steps(job: Job, folder: Path) -> list[Step]:
    work, device = job.workload, torch.device(job.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, weight_decay=0, fused=True)
    chats = [json.loads(line)["prompt"] for line in (folder / "tasks.jsonl").read_bytes().splitlines()]
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": work.new_tokens}
    clock = Clock(bool if job.device == "cpu" else torch.accelerator.synchronize)
    for step in range(job.steps):
        asked = [chat for chat in chats[step * work.prompts :][: work.prompts] for _ in range(work.group_size)]
        prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
        with clock.sampling(), torch.autocast(device.type, torch.bfloat16, job.precision == "bf16"):
            rows = model.generate(**prompts.to(device), **sampling, pad_token_id=tokenizer.pad_token_id)
        ids = rows[:, prompts["input_ids"].shape[1] :]
        ends = torch.isin(ids, torch.tensor(model.generation_config.eos_token_id, device=device)).int()
        real = ends.cumsum(1) - ends == 0
        rewards = torch.tensor(noise(ids.tolist()), device=device).view(work.prompts, -1)
        advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        weights, mask = advantages * real / real.sum(), torch.cat([prompts["attention_mask"], real], 1)
        for part in torch.arange(len(rows), device=device).split(job.micro_batch):
            with torch.autocast(device.type, torch.bfloat16, job.precision == "bf16"):
                output = model(rows[part, :-1], mask[part, :-1], use_cache=False, logits_to_keep=ids.shape[1])
            logprobs = output.logits.float().log_softmax(-1).gather(2, ids[part, :, None])[..., 0]
            (-weights[part] * logprobs).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.current["tokens"] = int(real.sum())
        clock.end_step()
    return clock.steps
