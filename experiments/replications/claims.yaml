# Fixed before any of these runs. Each method gets the learning rate with its best held-out reward on two other seeds.
length:
  claim: GRPO's length normalisation makes wrong completions longer than Dr. GRPO's
  source: Liu et al. 2025, arXiv:2503.20783
  methods: [algorithm=dr_grpo, algorithm=grpo]
  metric: eval/length/wrong
  expected: higher
  seeds: 10
  learning_rates: &rates [1.5e-4, 4.5e-4, 1.35e-3]
  shared: &brief trainer.steps=12
clip:
  claim: A higher upper clip keeps entropy up, with several updates a rollout
  source: Yu et al. 2025, arXiv:2503.14476
  methods: [loss.clip_high=0.2, loss.clip_high=0.28]
  metric: eval/entropy
  expected: higher
  seeds: 10
  learning_rates: [5.0e-5, 1.5e-4, 4.5e-4]
  shared: trainer.steps=6 trainer.prompts_per_step=32 trainer.minibatches=8 loss.aggregation=token_mean
maxrl:
  claim: MaxRL keeps a higher pass@k than GRPO
  source: MaxRL
  methods: [algorithm=grpo, advantage=maxrl]
  metric: eval/pass@16
  expected: higher
  seeds: 10
  learning_rates: *rates
  shared: *brief
maxent:
  claim: The listwise MaxEnt loss keeps more distinct correct answers than Dr. GRPO
  source: MaxEnt-GRPO
  methods: [algorithm=dr_grpo, algorithm=maxent_listwise]
  metric: eval/distinct_correct
  expected: higher
  seeds: 10
  learning_rates: *rates
  shared: *brief
c3:
  claim: C3 beats MAGRPO and MAPPO for the same generated tokens
  source: C3, arXiv:2603.06859
  methods:
    - algorithm=c3 advantage.critic_epochs=2 advantage.critic.lr=3e-4
    - algorithm=magrpo
    - algorithm=mappo advantage.critic_epochs=2 advantage.critic.lr=3e-4
  metric: eval/reward
  expected: lower
  seeds: 10
  learning_rates: [5.0e-5, 1.5e-4, 4.5e-4]
  # One role writes the first step of the working, and the other the second.
  shared: >-
    generator.max_new_tokens=5 model.check_prompts=false trainer.token_budget=12000 trainer.steps=100
    trainer.eval_every=100
distill:
  claim: On-policy distillation reaches a given score in fewer tokens than RL
  source: Agarwal et al. 2024, arXiv:2306.13649
  methods: [algorithm=grpo, algorithm=gkd teacher.name=experiment:countdown_teacher generator.group_size=2]
  metric: eval/reward
  measure: {summary: tokens, threshold: 0.35}
  expected: lower
  seeds: 10
  learning_rates: *rates
  shared: trainer.steps=12 trainer.eval_every=2 eval.samples=4
stale:
  claim: Importance weights repair training from a stale sampler
  source: truncated importance sampling
  # The sampler is up to 15 updates behind. CISPO's term is REINFORCE's times the truncated weight.
  methods: [loss=reinforce, loss=cispo loss.max_ratio=2]
  metric: eval/reward
  expected: higher
  seeds: 10
  learning_rates: [5.0e-5, 1.5e-4, 4.5e-4]
  shared: trainer.steps=2 trainer.prompts_per_step=128 trainer.minibatches=16 loss.aggregation=token_mean
