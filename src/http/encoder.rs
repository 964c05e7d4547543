//! Encodes metric families, and turns client-chosen names into safe labels.

use std::fmt;

use prometheus_client::encoding::{
    DescriptorEncoder, EncodeCounterValue, EncodeGaugeValue, EncodeLabelSet, NoLabelSet,
};
use prometheus_client::metrics::MetricType;
use ring::digest::{SHA256, digest};

use crate::escape;
use crate::log_text::start_of;
use crate::protocol::ErrorCode;
use crate::server::stats::{LATENCY_BUCKETS_US, LatencyHistogram};

/// A counter's name is given without its `_total`.
pub(super) struct MetricsEncoder<'a>(pub DescriptorEncoder<'a>);

impl MetricsEncoder<'_> {
    pub fn gauge(&mut self, name: &str, help: &str, value: impl EncodeGaugeValue) -> fmt::Result {
        let mut metric = (self.0).encode_descriptor(name, help, None, MetricType::Gauge)?;
        metric.encode_gauge(&value)
    }

    pub fn counter(
        &mut self,
        name: &str,
        help: &str,
        value: impl EncodeCounterValue,
    ) -> fmt::Result {
        let mut metric = (self.0).encode_descriptor(name, help, None, MetricType::Counter)?;
        metric.encode_counter::<NoLabelSet, _, u64>(&value, None)
    }

    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl EncodeLabelSet, impl EncodeGaugeValue)>,
    ) -> fmt::Result {
        let mut metric = (self.0).encode_descriptor(name, help, None, MetricType::Gauge)?;
        for (labels, value) in series {
            metric.encode_family(&labels)?.encode_gauge(&value)?;
        }
        Ok(())
    }

    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl EncodeLabelSet, impl EncodeCounterValue)>,
    ) -> fmt::Result {
        let mut metric = (self.0).encode_descriptor(name, help, None, MetricType::Counter)?;
        for (labels, value) in series {
            let mut one = metric.encode_family(&labels)?;
            one.encode_counter::<NoLabelSet, _, u64>(&value, None)?;
        }
        Ok(())
    }

    pub fn latencies(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (impl EncodeLabelSet, LatencyHistogram)>,
    ) -> fmt::Result {
        let seconds = |us: u64| us as f64 / 1e6;
        let mut metric = (self.0).encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (labels, LatencyHistogram { buckets, sum_us }) in series {
            let bounds = LATENCY_BUCKETS_US
                .into_iter()
                .map(seconds)
                .chain([f64::INFINITY]);
            let (count, buckets) = (buckets.iter().sum(), Vec::from_iter(bounds.zip(buckets)));
            let mut one = metric.encode_family(&labels)?;
            one.encode_histogram::<NoLabelSet>(seconds(sum_us), count, &buckets, None)?;
        }
        Ok(())
    }
}

/// The library escapes what would break the format, but not terminal control characters, so this
/// does. Backslashes are doubled first, and a truncated name gets a hash, so that two names never
/// share a series.
pub(super) fn label(name: &str) -> String {
    // A group id may have 32 KiB, and is repeated for each of its topics.
    let start = start_of(name);
    let mut label = escape::escaped(start.replace('\\', "\\\\"));
    if start.len() < name.len() {
        let hash = digest(&SHA256, name.as_bytes());
        let hash = u64::from_be_bytes(std::array::from_fn(|index| hash.as_ref()[index]));
        label += &format!("...{hash:016x}");
    }
    label
}

/// As Kafka spells it, such as `NOT_LEADER_OR_FOLLOWER`.
pub(super) fn error_name(code: i16) -> String {
    let camel = ErrorCode::try_from_code(code).map_or_else(String::new, |it| format!("{it:?}"));
    escape::lower_words(&camel, '_').to_ascii_uppercase()
}
