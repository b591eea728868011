//! DLIO 2.0 in the shapes of MLPerf Storage, scaled down: these are not MLPerf results.
//!
//! Each node has one simulated accelerator, which sleeps for an H100's time per step and is fed by
//! PyTorch's loader. The data fit in memory, which MLPerf's rules forbid. DLIO takes long to start,
//! so each file system gets one run, whose epochs are the rounds.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::turn::{Launch, Turn, take_turns};
use crate::options::Options;
use crate::report::{Report, Unit};
use crate::rig::host::dir_name;

struct Shape {
    name: &'static str,
    sample_bytes: u64,
    batch: u64,
    step_seconds: f64,
    steps: u64,
    checkpoint_bytes: Option<u64>,
}

const SHAPES: [Shape; 2] = [
    // Samples of a 32nd of the size, and the whole checkpoint.
    Shape {
        name: "3D U-Net",
        sample_bytes: 146_600_628 / 32,
        batch: 7,
        step_seconds: 0.323,
        steps: 12,
        checkpoint_bytes: Some(499_153_191),
    },
    // A quarter of the batch, and a file per sample in place of TFRecords.
    Shape {
        name: "ResNet-50",
        sample_bytes: 114_660,
        batch: 400 / 4,
        step_seconds: 0.224,
        steps: 16,
        checkpoint_bytes: None,
    },
];
/// Utilisation leaves out the first step.
const STEPS_MIN: u64 = 3;

pub(crate) fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let logs = std::path::absolute(options.out.join(dir_name("dlio")))?;
    take_turns(options, ("dlio_benchmark", Launch::Mpi), 1, report, |turn, report| {
        SHAPES.iter().try_for_each(|shape| {
            let measured = turn
                .run(|node| shape.arguments(options, turn, node, &logs))
                .and_then(|_| shape.collect(options, &turn.target.name, &logs, report));
            _ = fs::remove_dir_all(&logs);
            measured
        })
    })
}

impl Shape {
    fn arguments(&self, options: &Options, turn: &Turn, node: u16, logs: &Path) -> Vec<String> {
        let dir = format!("{}/{}", turn.dir(node), self.batch);
        let files = options.scaled(self.steps).max(STEPS_MIN) * self.batch * u64::from(turn.nodes);
        let settings = [
            "workflow.generate_data=True".to_owned(),
            format!("workflow.checkpoint={}", self.checkpoint_bytes.is_some()),
            format!("dataset.data_folder='{dir}/data'"),
            format!("dataset.num_files_train={files}"),
            format!("dataset.record_length={}", self.sample_bytes),
            "dataset.record_length_stdev=0".to_owned(),
            format!("dataset.record_length_resize={}", self.sample_bytes.min(1 << 16)),
            format!("reader.batch_size={}", self.batch),
            "reader.read_threads=1".to_owned(),
            format!("train.epochs={}", options.rounds),
            format!("train.computation_time={}", self.step_seconds),
            format!("checkpoint.checkpoint_folder='{dir}/checkpoints'"),
            "checkpoint.checkpoint_after_epoch=1".to_owned(),
            "checkpoint.epochs_between_checkpoints=1".to_owned(),
            format!("checkpoint.model_size={}", options.scaled(self.checkpoint_bytes.unwrap_or(0))),
            format!("output.folder='{}'", logs.display()),
        ];
        let base =
            ["workload=unet3d_h100".to_owned(), format!("hydra.run.dir='{}'", logs.display())];
        base.into_iter().chain(settings.map(|setting| format!("++workload.{setting}"))).collect()
    }

    fn collect(
        &self,
        options: &Options,
        target: &str,
        logs: &Path,
        report: &mut Report,
    ) -> Result<()> {
        let read = |name: &str| -> Result<Value> {
            let text = fs::read(logs.join(name)).with_context(|| format!("DLIO left no {name}"))?;
            Ok(serde_json::from_slice(&text)?)
        };
        let mut add = |what: &str, unit, value: f64| {
            let work = format!("DLIO {}, scaled down: {what}", self.name);
            report.add(&work, target, unit, value);
        };
        let (summary, epochs) = (read("summary.json")?, read("per_epoch_stats.json")?);
        for epoch in 0..usize::from(options.rounds) {
            let metric = |key: &str| {
                summary["metric"][key][epoch].as_f64().with_context(|| format!("no {key}"))
            };
            add("accelerator use", Unit::Percent, metric("train_au_percentage")?);
            add("samples", Unit::PerSecond, metric("train_throughput_samples_per_second")?);
            if let Some(bytes) = self.checkpoint_bytes {
                let seconds = duration_seconds(&epochs[(epoch + 1).to_string()]["ckpt1"]);
                let mib = options.scaled(bytes) as f64 / f64::from(1 << 20);
                add("checkpoint", Unit::MibPerSecond, mib / seconds.context("no checkpoint")?);
            }
        }
        Ok(())
    }
}

/// From times like 2030-01-31T23:59:59.123456, since DLIO rounds its own durations to 10 ms.
fn duration_seconds(span: &Value) -> Option<f64> {
    let time_of_day = |key: &str| {
        let mut fields = span[key].as_str()?.split_once('T')?.1.split(':');
        fields.try_fold(0.0, |sum, field| Some(sum * 60.0 + field.parse::<f64>().ok()?))
    };
    Some((time_of_day("end")? - time_of_day("start")?).rem_euclid(86_400.0))
}
