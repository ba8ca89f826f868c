"""Every benchmark by name. Each is a function from `Data` to a `Result`.

A function is imported only when it runs, so no benchmark needs the libraries of another.
"""

GROUPS = {
    "peers": {
        "concat": "speed:concat",
        "proteins": "speed:proteins",
        "best_fit": "speed:best_fit",
        "blend": "speed:blend",
        "start": "speed:start",
    },
    "alone": {
        "gigagpt": "speed:giga",
        "settings": "speed:settings",
        "shards": "shards:speed",
        "opening": "shards:opening",
        "cold_shuffled": "cold:shuffled",
        "cold_in_order": "cold:in_order",
        "dense": "blocks:speed",
        "block_reads": "blocks:reads",
        "block_jumps": "blocks:jumps",
        "block_memory": "blocks:memory",
        "block_blends": "blocks:blends",
        "fill": "scale:fill",
        "first_batch": "scale:first_batch",
        "resume": "scale:resume",
        "saving": "scale:saving",
        "memory": "memory:growth",
        "memory_shapes": "memory:shapes",
        "blend_memory": "memory:blend",
        "page_tables": "memory:page_tables",
        "progress": "changes:progress",
        "set_weights": "changes:set_weights",
        "without": "changes:without",
        "state_size": "changes:state_size",
        "selected_half": "choosing:selected_half",
        "selecting": "choosing:selecting",
        "seeded_split": "choosing:seeded_split",
        "balance": "long_context:balance",
        "slices": "long_context:slices",
        "attention": "long_context:attention",
        "shuffle": "shuffle:losses",
        "fresh_rows": "fresh_rows:losses",
        "prepare_checks": "prepare.checks:checks",
        "dpo": "packed_pairs:dpo",
        "embedding": "embedding:proteins",
    },
    "remote": {
        "remote_race": "remote.race:race",
        "remote_fetching": "remote.costs:fetching",
        "remote_opening": "remote.costs:opening",
        "remote_reweighting": "remote.costs:reweighting",
        "remote_waiting": "remote.costs:waiting",
    },
    "prepare": {
        "prepare_engine": "prepare.speed:engine",
        "prepare_usual_engine": "prepare.speed:usual_engine",
        "prepare_peers": "prepare.speed:peers",
        "prepare_bucket": "prepare.speed:from_a_bucket",
        "prepare_memory": "prepare.growth:memory",
        "prepare_shards": "prepare.growth:shards",
    },
    "gpu": {"gpu": "gpu:delivery"},
}
BENCHMARKS = {name: function for group in GROUPS.values() for name, function in group.items()}
DEFAULT = ["peers", "alone", "remote", "prepare"]
# The Makefile's targets that install what a group needs besides the tests' own libraries.
NEEDS = {
    "peers": ["rivals"],
    "remote": ["rivals", "seaweedfs"],
    "prepare": ["rivals", "seaweedfs", "build/prose.jsonl", "build/tokenizers-1/.installed"],
}
CHARTED = ["concat", "proteins", "best_fit", "blend"]
