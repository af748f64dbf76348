//! Gathers the dumps of a running job, starting from one address.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use oxcl_core::{Error, Result, lock};
use oxcl_serve::{Answer, Endpoint, Token, Unanswered};

use crate::Input;
use crate::words::printable;

const PATIENCE: Duration = Duration::from_secs(5);
const AT_ONCE: usize = 128;
/// The rank at the given port may be the very one that is dead or frozen. Then the next ones are tried.
const NEIGHBOURS: u16 = 7;

/// Asks each address, several at a time.
fn ask_all<T: Send>(
    targets: Vec<(T, SocketAddr)>,
    token: Option<&Token>,
    endpoints: bool,
) -> Vec<(T, SocketAddr, Result<Answer, Unanswered>)> {
    let helpers = targets.len().min(AT_ONCE);
    let (targets, answers) = (Mutex::new(targets.into_iter()), Mutex::new(Vec::new()));
    let next = || lock(&targets).next();
    let work = || {
        while let Some((key, address)) = next() {
            let answer = oxcl_serve::ask(address, token, endpoints, PATIENCE);
            lock(&answers).push((key, address, answer));
        }
    };
    std::thread::scope(|scope| {
        (1..helpers).for_each(|_| _ = std::thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
    std::mem::take(&mut lock(&answers))
}

impl Input {
    /// Lets [`Self::ask`] go on to whatever hosts the first rank names, and show them the secret's token.
    pub fn follow(&mut self, follows: bool) {
        self.follows = follows;
    }

    /// Adds the dumps of the rank at one of `addresses`, which are those of one name, and of the other ranks on
    /// that host. `secret` is the job's.
    pub fn ask(&mut self, addresses: &[SocketAddr], secret: Option<&str>) -> Result<()> {
        let token = secret.map(Token::of);
        let (address, first) = first_answer(addresses, token.as_ref())?;
        let mut heard: HashSet<_> = self.answered.iter().copied().collect();
        heard.insert(first.rank);
        // Rank r listens on rank 0's port plus r, whatever an answer says.
        let base = |port: u16, rank: usize| usize::from(port).checked_sub(rank);
        let own = base(address.port(), first.rank);
        let in_place = |at: &&Endpoint| own.is_some() && base(at.port, at.rank) == own;
        let mut others = Vec::new();
        for at in first.endpoints.iter().filter(in_place).filter(|at| heard.insert(at.rank)) {
            let mut address = address;
            address.set_port(at.port);
            match at.host {
                Some(host) if self.follows || addresses.iter().any(|named| named.ip() == host) => {
                    address.set_ip(host)
                }
                Some(host) => {
                    self.elsewhere.insert(at.rank, host);
                    continue;
                }
                None => {}
            }
            others.push((at.rank, address));
        }
        let others = ask_all(others, token.as_ref(), false);
        for (rank, address, answer) in others.into_iter().chain([(first.rank, address, Ok(first))]) {
            match answer {
                Ok(answer) if answer.rank != rank => {
                    let why = Unanswered::Failed("a rank of another job listens there".to_owned());
                    self.unanswered.insert(rank, (address, why));
                }
                Ok(answer) => {
                    self.unanswered.remove(&rank);
                    self.answered.push(rank);
                    self.add(answer.dump);
                }
                Err(why) => _ = self.unanswered.insert(rank, (address, why)),
            }
        }
        Ok(())
    }
}

fn first_answer(addresses: &[SocketAddr], token: Option<&Token>) -> Result<(SocketAddr, Answer)> {
    let mut complaint = None;
    for steps in [0..=0, 1..=NEIGHBOURS] {
        let step = |&(mut address): &SocketAddr, step| {
            // The address that ranks listen on may be given as it is.
            if address.ip().is_unspecified() {
                address.set_ip(if address.is_ipv4() {
                    Ipv4Addr::LOCALHOST.into()
                } else {
                    Ipv6Addr::LOCALHOST.into()
                });
            }
            address.set_port(address.port().checked_add(step)?);
            Some((step, address))
        };
        let targets = steps.flat_map(|by| addresses.iter().filter_map(move |address| step(address, by)));
        let mut answers = ask_all(targets.collect(), token, true);
        answers.sort_by_key(|(step, _, answer)| (matches!(answer, Err(Unanswered::Absent)), *step));
        for (step, address, answer) in answers {
            match answer {
                // Its job's ports begin above the given one.
                Ok(answer) if answer.rank < step.into() => {}
                Ok(answer) => return Ok((address, answer)),
                Err(why @ Unanswered::Refused) => {
                    return Err(Error::invalid(format!("cannot ask {address}: {why}")));
                }
                Err(why) => _ = complaint.get_or_insert(printable(&format!("{address}: {why}"))),
            }
        }
    }
    let complaint = complaint.unwrap_or_else(|| "that name: it has no address".to_owned());
    Err(Error::System {
        message: format!("no rank answers at {complaint}. Is the job running, with OXCL_SERVE set?"),
    })
}
