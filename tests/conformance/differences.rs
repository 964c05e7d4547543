//! Where Hayase answers otherwise than Kafka, and why. `docs/compatibility.md` tells users the same.

pub struct Difference {
    pub why: &'static str,
    /// Patterns for `scene/step vN field: Kafka's value -> ours`. Each must match something.
    pub lines: &'static [&'static str],
}

pub const ALLOWED: &[Difference] = &[
    Difference {
        why: "There is one metadata version, and eligible leader replicas cannot be turned off.",
        lines: &[
            "api-versions/list v3 .supported_features*",
            "api-versions/* .supported_features[metadata.version].min_version: 7 -> 33",
            "api-versions/* .supported_features[eligible.leader.replicas.version].min_version: 0 -> 1",
        ],
    },
    Difference {
        why: "The Metadata request that creates a topic returns it, since some clients do not retry.",
        lines: &[
            "auto-creation/first v12 .topics[new].error_code: 3 -> 0",
            "auto-creation/first v12 .topics[new].partitions*",
            "auto-creation/first v12 .topics[new].topic_id: * -> <id>",
        ],
    },
    Difference {
        why: "Told that an old retry is out of order, Java's producer repeats it until it expires.",
        lines: &[
            "*/old retry, not from zero v12 *.error_code: 45 -> 46",
            "*/retry of the sixth last v12 *.error_code: 45 -> 46",
        ],
    },
    Difference {
        why: "Kafka acknowledges a batch with stray bytes after it, or with misnumbered records.",
        lines: &[
            "bad-batches/a batch and a half*",
            "bad-batches/offset deltas out of order*",
        ],
    },
    Difference {
        why: "Where Kafka answers UNKNOWN_SERVER_ERROR, Hayase says what is invalid.",
        lines: &[
            "acls/codes of filters v3 .*.error_code: -1 -> 42",
            "bad-batches/garbage as * .*.error_code: -1 -> 87",
            "bad-batches/unknown codec * .*.error_code: -1 -> 87",
            "incremental-configs/unknown operation * .*.error_code: -1 -> 42",
            "metadata/neither name nor id * .*.error_code: -1 -> 42",
            "share-refusals/an unknown topic *",
            "share-refusals/acknowledging in it *",
        ],
    },
    Difference {
        why: "A refused batch is answered without the log's start, which another shard may own.",
        lines: &[
            "bad-batches/*.log_start_offset: 0 -> -1",
            "topic-rules/*.log_start_offset: 0 -> -1",
            "idempotence/*.log_start_offset: 0 -> -1",
            "transactional-produce/*.log_start_offset: 0 -> -1",
        ],
    },
    Difference {
        why: "Kafka answers a retry with an append time even on a CreateTime topic.",
        lines: &["*/retry *.log_append_time_ms: <some> -> -1"],
    },
    Difference {
        why: "Before version 15 a fetch has no broker epoch, and so is a consumer's.",
        lines: &["fetch/as an unknown replica *"],
    },
    Difference {
        why: "Either broker may list an aborted transaction that starts after the records it sends.",
        lines: &["read-committed/open, from 0 v12 *.aborted_transactions*"],
    },
    Difference {
        why: "Kafka looks for the newest record of all, and gives none if that one is not stable.",
        lines: &["read-committed/list -3 v7 *: -1 -> *"],
    },
    Difference {
        why: "A consumer whose group is gone is told to join again, not to give up.",
        lines: &["consumer-life/beat in no group v* .error_code: 69 -> 25"],
    },
    Difference {
        why: "A share group's member that waits for its first partitions is asked back sooner.",
        lines: &["share-life/join v1 .heartbeat_interval_ms: 5000 -> 100"],
    },
    Difference {
        why: "A fetch of no partitions opens no session.",
        lines: &["fetch-sessions/open for none v* .session_id: <some> -> 0"],
    },
    Difference {
        why: "Kafka makes its default a cluster setting, for its eligible leader replicas.",
        lines: &["describe-configs/all v4 *.configs[min.insync.replicas].config_source: 3 -> 5"],
    },
    Difference {
        why: "A number is described with the value in effect, whichever of its keys gave it.",
        lines: &["describe-configs/broker v4 *.configs[log.retention.ms].value: None -> *"],
    },
    Difference {
        why: "Hayase has settings of its own, and describes some that Kafka only accepts.",
        lines: &["describe-configs/key *: absent -> *"],
    },
    Difference {
        why: "Kafka changes these only for a listener that is added at run time, and cannot advertise that.",
        lines: &[
            "describe-configs/key config.providers: dynamic -> static",
            "describe-configs/key listener*: dynamic -> static",
            "describe-configs/key sasl.*: dynamic -> static",
            "describe-configs/key ssl.c*: dynamic -> static",
            "describe-configs/key ssl.en*: dynamic -> static",
        ],
    },
    Difference {
        why: "Every write is synced by default.",
        lines: &["*.configs[flush.messages].value: *"],
    },
    Difference {
        why: "node.id has a default.",
        lines: &["describe-configs/broker v4 *.configs[node.id].synonyms*"],
    },
    Difference {
        why: "A broker setting that would do nothing is refused.",
        lines: &["incremental-configs/unknown broker key v1 *.error_code: 0 -> 42"],
    },
];
