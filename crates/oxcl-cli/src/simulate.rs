//! `oxcl simulate`: what the cost model expects of each algorithm.

use std::io::Write;

use oxcl_core::settings::parse;
use oxcl_core::{CallKind, DataType, Transport};
use oxcl_schedule::{Fabric, Topology};
use oxcl_tune::{Query, collective};

use crate::table::{self, Column};
use crate::{Device, Failure, Result, count_up_to};

/// The schedules of more ranks take too long to read.
const MOST_RANKS: usize = 1 << 17;
/// This keeps one rank's traffic inside 64 bits.
const MOST_BYTES: u64 = 1 << 40;

const COLUMNS: [Column; 6] = [
    ("algorithm", 16),
    ("predicted us", 14),
    ("rounds", 6),
    ("rank sends (B)", 14),
    ("host sends (B)", 14),
    ("fixed order", 11),
];

/// A call and a job, which need not exist.
#[derive(clap::Args)]
pub struct Situation {
    /// The collective: all-reduce, broadcast, reduce, all-gather, reduce-scatter, all-to-all, gather, scatter or barrier
    #[arg(value_name = "OP", value_parser = collective)]
    kind: CallKind,
    /// The number of ranks
    #[arg(short = 'n', long, value_name = "N", value_parser = count_up_to::<MOST_RANKS>)]
    ranks: usize,
    /// The size of the call's larger buffer, such as 4096, 64K or 1M; a barrier needs none
    #[arg(long, value_name = "B", value_parser = parse::bytes)]
    bytes: Option<usize>,
    /// The number of hosts; each gets a run of consecutive ranks
    #[arg(long, value_name = "H", default_value = "1", value_parser = count_up_to::<MOST_RANKS>)]
    hosts: usize,
    /// The type of the elements
    #[arg(long, default_value = "f32")]
    dtype: DataType,
    /// Where the buffers are
    #[arg(long, default_value = "cpu")]
    device: Device,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    situation: Situation,
    /// What carries data inside a host: shm or tcp
    #[arg(long, default_value = "shm")]
    transport: Transport,
    /// Assume that N ranks share each core, or GPU [default N: 2]
    #[arg(long, value_name = "N", require_equals = true, value_parser = count_up_to::<MOST_RANKS>)]
    crowded: Option<Option<usize>>,
}

impl Situation {
    pub fn query(&self) -> Result<Query> {
        let Self { kind, ranks, hosts, dtype, .. } = *self;
        let bytes = match self.bytes {
            _ if kind == CallKind::Barrier => 0,
            Some(bytes) if bytes as u64 <= MOST_BYTES => bytes,
            Some(_) => return Err(Failure::Usage("--bytes can be at most 1T".into())),
            None => return Err(Failure::Usage(format!("{kind} needs --bytes"))),
        };
        if hosts > ranks {
            return Err(Failure::Usage(format!("{ranks} ranks cannot fill {hosts} hosts")));
        }
        Ok(Query::new(kind, bytes).ranks(ranks, hosts).dtype(dtype).device(self.device == Device::Cuda))
    }
}

/// The comment that heads a report.
pub fn title(Query { kind, bytes, dtype, ranks, hosts, .. }: &Query) -> String {
    format!("# {kind} of {bytes} bytes of {dtype}; ranks: {ranks}, hosts: {hosts}")
}

impl Args {
    pub fn report(self, out: &mut impl Write) -> Result {
        let query @ Query { kind, bytes, dtype, ranks, hosts, device, .. } = self.situation.query()?;
        let topology = Topology::from_labels((0..ranks).map(|rank| rank * hosts / ranks));
        let fabric = Fabric {
            device,
            shared_memory: self.transport == Transport::Shm,
            crowding: self.crowded.map_or(1, |sharing| sharing.unwrap_or(2) as u32),
        };
        let mut predictions = oxcl_schedule::simulate(kind, bytes, dtype, &topology, fabric);
        predictions.sort_by(|a, b| a.time_us.total_cmp(&b.time_us));

        writeln!(out, "{}", title(&query))?;
        writeln!(out, "# These are predictions from a cost model. `oxcl bench` measures.")?;
        writeln!(out, "{}", table::header(&COLUMNS))?;
        for prediction in predictions {
            let cells = [
                prediction.algorithm.to_string(),
                format!("{:.2}", prediction.time_us),
                prediction.rounds.to_string(),
                prediction.bytes_sent.to_string(),
                match prediction.bytes_leaving_host {
                    u64::MAX => "over 2^64".to_owned(),
                    bytes => bytes.to_string(),
                },
                if prediction.keeps_order { "yes" } else { "no" }.to_owned(),
            ];
            writeln!(out, "{}", table::row(&COLUMNS, &cells))?;
        }
        Ok(())
    }
}
