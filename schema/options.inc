// The fields of WorkerOptions, in order, which are also Python's keywords. Only ever append.
//
//   GRADWIRE_OPTION(name, type, default, holder, applies to, range, help)
//
// default     {} is empty, or left to the environment or recipe. An optional field starts unset.
// holder      kOwn: workers may differ. kJob: they must agree, and job.fbs has it in Settings.
//             kCodec: they must agree, and the codecs check it.
// applies to  kAll, or any of kDelta (only that recipe), kRounds (not the recipe "gradient"),
//             kSelection (not beside a codec) and kTrainers (not federated hosts).
// range       What the value `v` must be in a job with the settings `s`.
//
// GRADWIRE_FIELD declares a field that is no keyword. The includer defines both macros.

GRADWIRE_OPTION(servers, std::optional<std::string>, {}, kOwn, kAll, Any(),
    "host:port,host:port in shard order. Empty: rank 0 hosts a shard.")
GRADWIRE_OPTION(job, std::optional<std::string>, {}, kOwn, kAll, Any(), "The job's name.")
GRADWIRE_OPTION(if_exists, std::string, "join", kOwn, kAll, Any(), "join, resume or replace.")
GRADWIRE_OPTION(rank, std::optional<std::int64_t>, {}, kOwn, kTrainers, Any(), "Counts from 0.")
GRADWIRE_OPTION(world_size, std::optional<std::int64_t>, {}, kOwn, kTrainers, Any(),
    "How many ranks the rounds wait for from the start.")
GRADWIRE_OPTION(token, std::string, {}, kOwn, kAll, Any(), "The secret that the shards ask for.")
GRADWIRE_OPTION(token_file, std::string, {}, kOwn, kAll, Any(), "A file that holds the token.")

GRADWIRE_OPTION(recipe, std::string, "auto", kJob, kAll, OneOf(v, kRecipeNames),
    "What a worker pushes, and who steps the weights.")
GRADWIRE_OPTION(density, std::optional<double>, {}, kJob, kAll, Fraction(v, "the fraction kept, "),
    "The fraction of elements kept in a push.")
GRADWIRE_OPTION(pull_density, std::optional<double>, {}, kJob, kAll,
    Fraction(v, "the fraction kept, "), "The fraction of elements kept in a pull.")
GRADWIRE_OPTION(value_bits, std::optional<std::int64_t>, {}, kJob, kAll,
    Range(IsValueWidth(v), "2, 4, 8, 16 or 32"), "The width of each value sent.")
GRADWIRE_OPTION(warmup_steps, std::optional<std::int64_t>, {}, kJob, kSelection,
    Range(v <= 1ULL << 40, "from 0 to 2^40"), "Steps over which the densities fall.")
GRADWIRE_OPTION(local_steps, std::optional<std::int64_t>, {}, kJob, kDelta | kTrainers,
    From(v, 1, kMaxLocalSteps), "Steps per exchange.")

GRADWIRE_OPTION(warmup_epochs, std::optional<std::int64_t>, {}, kJob, kSelection,
    From(v, 1, kMaxWarmupStages), "The number of warm-up stages.")
GRADWIRE_OPTION(warmup_coeff, std::optional<std::vector<double>>, {}, kJob, kSelection,
    PerStage(v, s.warmup_epochs), "The first stage's density, or each stage's.")
GRADWIRE_OPTION(pull_overshoot, std::optional<double>, {}, kJob, kAll, BelowOne(v),
    "The fraction of its threshold that a shard adds to each entry.")
GRADWIRE_OPTION(per_tensor, std::optional<bool>, {}, kJob, kSelection, Any(),
    "Selects within each tensor, not over the model.")
GRADWIRE_OPTION(dense_layers, std::optional<bool>, {}, kJob, kSelection, Any(),
    "Pushes tensors of under two dimensions whole.")
GRADWIRE_OPTION(momentum_masking, std::optional<bool>, {}, kJob, kSelection, Any(),
    "Clears a sent element's momentum under DGC.")
GRADWIRE_OPTION(gradient_clipping, double, 0, kJob, kAll,
    Range(v >= 0 && std::isfinite(v), "a norm, or 0 for none"), "Each tensor's largest L2 norm.")
GRADWIRE_OPTION(sample_ratio, double, 1, kJob, kSelection,
    s.per_tensor ? Fraction(v) : Range(v == 1, "1 unless per_tensor is set"),
    "The part of a tensor from which its threshold is estimated.")
GRADWIRE_OPTION(strided_sample, bool, true, kJob, kSelection, Any(), "Samples at even distances.")
GRADWIRE_OPTION(max_adaptation_iters, std::int64_t, 10, kJob, kSelection, From(v, 0, 100),
    "How often a sampled threshold may be corrected.")
GRADWIRE_OPTION(compress_lower_bound, double, 0.8, kJob, kSelection, Fraction(v),
    "A sampled threshold falls if it keeps under this times the target.")
GRADWIRE_OPTION(compress_upper_bound, double, 1.3, kJob, kSelection, From(v, 1, 100),
    "A sampled threshold rises if it keeps over this times the target.")
GRADWIRE_OPTION(resample, bool, true, kJob, kSelection, Any(), "Trims a surplus without a retry.")
GRADWIRE_OPTION(seed, std::int64_t, 0, kOwn, kAll, Any(), "Seeds sampling and random codecs.")

GRADWIRE_OPTION(quorum, std::int64_t, 0, kJob, kRounds | kTrainers, From(v, 0, kMaxWorkers),
    "A round also closes after this many pushes.")
GRADWIRE_OPTION(round_deadline, double, 0, kJob, kRounds, Seconds(v, 0),
    "A round also closes this long after its first push.")
GRADWIRE_OPTION(max_staleness, std::int64_t, 0, kJob, kRounds | kTrainers,
    RoundsCloseEarly(s) ? Range(v == 0, "0 with a quorum or a round_deadline")
                        : From(v, 0, kMaxStaleness), "How many rounds a worker may run ahead.")

GRADWIRE_OPTION(timeout, double, 300, kOwn, kAll, Seconds(v), "The wait for a silent shard.")
GRADWIRE_OPTION(round_timeout, double, 7200, kOwn, kAll, Seconds(v), "The wait for live workers.")
GRADWIRE_OPTION(lease, std::optional<double>, {}, kOwn, kAll, Seconds(v, 0.2),
    "The others' wait for this one.")

GRADWIRE_OPTION(threads, std::optional<std::int64_t>, {}, kOwn, kAll, Count(v, 1, kMaxThreads),
    "Threads for compressing, which do not affect the result.")
GRADWIRE_FIELD(Rendezvous rendezvous)
// Polled during waits. Returning true ends the wait with kCancelled.
GRADWIRE_FIELD(std::function<bool()> interrupted)

GRADWIRE_OPTION(residual_decay, std::optional<double>, 1, kJob, kSelection,
    ReplacesSgd(s) ? Range(v == 1, "1 in the DGC recipes")
                   : Fraction(v, "the fraction of the residual kept, "), "Applied each round.")
GRADWIRE_OPTION(lookahead, std::optional<double>, {}, kJob, kDelta | kTrainers, From(v, 0, 100),
    "How many steps of the current motion are pushed early.")
GRADWIRE_OPTION(residual_share, std::optional<double>, {}, kJob, kDelta | kTrainers, From(v, 0, 1),
    "How much of its unsent change a worker keeps in its model.")
GRADWIRE_OPTION(outer_optimizer, std::optional<std::string>, "sgd", kJob, kDelta,
    OneOf(v, kOuterOptimizerNames), "How the shards apply the mean push.")
GRADWIRE_OPTION(outer_lr, std::optional<double>, 1, kJob, kDelta,
    Range(v > 0 && v <= 100, "above 0 and at most 100"), "The outer optimizer's rate.")
GRADWIRE_OPTION(outer_momentum, std::optional<double>, {}, kJob, kDelta, BelowOne(v),
    "The outer optimizer's momentum or first beta.")
GRADWIRE_OPTION(outer_beta2, std::optional<double>, 0.99, kJob, kDelta, BelowOne(v), "For Adam.")
GRADWIRE_OPTION(outer_eps, std::optional<double>, 1e-8, kJob, kDelta, From(v, 1e-30, 1),
    "For Adam.")
GRADWIRE_OPTION(overlap, std::optional<bool>, {}, kOwn, kDelta | kTrainers, Any(),
    "Exchanges while stepping.")
GRADWIRE_OPTION(share_buffers, bool, true, kOwn, kAll, Any(), "Averages the model's buffers.")
GRADWIRE_OPTION(share_moments, bool, true, kOwn, kTrainers, Any(),
    "Pools the second moments of an adaptive optimizer.")
GRADWIRE_OPTION(share_frozen, std::optional<bool>, {}, kOwn, kAll, Any(),
    "Whether the shards get frozen parameters. Unset: only when needed.")
GRADWIRE_FIELD(OptimizerTraits optimizer)
GRADWIRE_FIELD(ExtrasAccess extras)

GRADWIRE_OPTION(codec, std::string, {}, kCodec, kAll, Any(), "Replaces the recipe's selection.")
GRADWIRE_OPTION(memory, std::string, {}, kCodec, kAll, Any(), "Keeps what the codec leaves out.")
GRADWIRE_OPTION(pull_codec, std::string, {}, kCodec, kAll, Any(), "The codec for pulls.")
// Such as {{"quantum_num", 15}}. A flag is 0 or 1. docs/reference/codecs.md lists them.
GRADWIRE_FIELD(std::map<std::string, double> knobs)
GRADWIRE_OPTION(full_update_layers, std::vector<std::int64_t>, {}, kCodec, kAll, Any(),
    "The positions of parameters that are sent whole.")

GRADWIRE_FIELD(std::optional<DeviceOptions> device)
GRADWIRE_OPTION(on_device, bool, true, kOwn, kAll, Any(), "Faces compress on the model's GPU.")
GRADWIRE_OPTION(allow_stale, bool, false, kOwn, kAll, Any(),
    "Goes on from older weights if the latest are lost.")
GRADWIRE_OPTION(plan, std::string, "auto", kOwn, kTrainers, Any(),
    "Which defaults apply: near, far, fit or sparse.")
GRADWIRE_OPTION(fragments, std::optional<std::int64_t>, 1, kJob, kDelta | kTrainers,
    From(v, 1, kMaxFragments), "The parts of the model, of which each round carries one.")
GRADWIRE_OPTION(traffic, std::optional<double>, 1, kJob, kSelection | kTrainers, From(v, 0.01, 100),
    "Sends about this many times the plan's bytes. More follows dense training more closely.")
GRADWIRE_OPTION(guard, std::optional<double>, 1, kJob, kDelta | kSelection | kTrainers,
    From(v, 1, 1024), "How many times denser rounds may get if compression falls behind.")
GRADWIRE_OPTION(pace, std::optional<double>, {}, kOwn, kDelta | kTrainers, Pace(v, s),
    "This worker's speed over the fastest one's, or kAutoPace to go by the clock.")
GRADWIRE_OPTION(weight, std::optional<double>, {}, kOwn, kTrainers,
    From(v, 1 / kMaxWeight, kMaxWeight), "The samples in its step, in a unit that all share.")
GRADWIRE_FIELD(std::optional<PartOptions> part)
GRADWIRE_OPTION(screening, std::string, "faults", kJob, kAll, OneOf(v, kScreeningNames),
    "What the shards do about a worker whose pushes are out of line.")

#undef GRADWIRE_OPTION
#undef GRADWIRE_FIELD
