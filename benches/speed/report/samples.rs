//! What a part has measured, round by round.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    PerSecond,
    MibPerSecond,
    Microseconds,
    Milliseconds,
    Seconds,
    Mib,
    Percent,
}

impl Unit {
    /// A number with this unit's symbol.
    pub(super) fn amount(self, number: &str) -> String {
        let symbol = match self {
            Unit::PerSecond => "/s",
            Unit::MibPerSecond => " MiB/s",
            Unit::Microseconds => " µs",
            Unit::Milliseconds => " ms",
            Unit::Seconds => " s",
            Unit::Mib => " MiB",
            Unit::Percent => "%",
        };
        format!("{number}{symbol}")
    }

    /// How fast `value` is, where `reference` is 1.
    pub(super) fn speed(self, value: f64, reference: f64) -> Option<f64> {
        match self {
            Unit::PerSecond | Unit::MibPerSecond => Some(value / reference),
            Unit::Microseconds | Unit::Milliseconds | Unit::Seconds => Some(reference / value),
            Unit::Mib | Unit::Percent => None,
        }
    }
}

/// One round of one work on one file system.
#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Sample {
    pub(crate) value: f64,
    pub(crate) latencies_us: Vec<f64>,
    /// Of the clients, and of Mayfly's daemons on this machine.
    pub(crate) cpu_seconds: Option<f64>,
    /// The largest daemon's peak resident memory so far, shared memory included.
    pub(crate) daemon_bytes: Option<u64>,
}

impl From<f64> for Sample {
    fn from(value: f64) -> Sample {
        Sample { value, ..Sample::default() }
    }
}

impl Sample {
    /// Turns the rate of `clients` together into the seconds that an operation takes, by `scale`.
    pub(crate) fn into_time(self, clients: u16, scale: f64) -> Sample {
        Sample { value: f64::from(clients) / self.value * scale, ..self }
    }
}

#[derive(Serialize, Deserialize, Clone, Copy)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Goal {
    /// At most this many times the reference's time.
    TimesReference(f64),
    /// In the work's own unit.
    AtMost(f64),
}

/// The rounds of one work on one file system.
#[derive(Serialize, Deserialize)]
pub(crate) struct Series {
    pub(super) work: String,
    pub(super) file_system: String,
    pub(super) unit: Unit,
    pub(super) samples: Vec<Sample>,
    pub(super) goal: Option<Goal>,
}

impl Series {
    pub(crate) fn aim_for(&mut self, goal: Goal) {
        self.goal = Some(goal);
    }
}

#[derive(Serialize, Deserialize, Default)]
pub(crate) struct Report {
    /// Those of one work are neighbours.
    pub(super) series: Vec<Series>,
    /// What was left out, and why.
    pub(super) notes: Vec<String>,
}

impl Report {
    pub(crate) fn add(
        &mut self,
        work: &str,
        file_system: &str,
        unit: Unit,
        sample: impl Into<Sample>,
    ) -> &mut Series {
        let known =
            self.series.iter().position(|it| it.work == work && it.file_system == file_system);
        let place = known.unwrap_or_else(|| {
            let last = self.series.iter().rposition(|series| series.work == work);
            let place = last.map_or(self.series.len(), |last| last + 1);
            let (work, file_system) = (work.to_owned(), file_system.to_owned());
            let series = Series { work, file_system, unit, samples: Vec::new(), goal: None };
            self.series.insert(place, series);
            place
        });
        self.series[place].samples.push(sample.into());
        &mut self.series[place]
    }

    pub(crate) fn note(&mut self, note: String) {
        eprintln!("{note}");
        self.notes.push(note);
    }
}
