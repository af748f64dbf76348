//! Gathers the dumps of a running job, starting from one address.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use oxcl_core::{Error, Result, lock};
use oxcl_serve::{Answer, Token, Unanswered};

use crate::Input;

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
    /// Adds the dumps of the rank at one of `addresses`, which are those of one name, and of all ranks that it
    /// knows. `secret` is the job's.
    pub fn ask(&mut self, addresses: &[SocketAddr], secret: Option<&str>) -> Result<()> {
        let token = secret.map(Token::of);
        let (address, first) = first_answer(addresses, token.as_ref())?;
        let mut heard: HashSet<_> = self.answered.iter().copied().collect();
        heard.insert(first.rank);
        let others = first.endpoints.iter().filter(|at| heard.insert(at.rank)).map(|at| {
            let mut address = address;
            at.host.into_iter().for_each(|host| address.set_ip(host));
            address.set_port(at.port);
            (at.rank, address)
        });
        let others = ask_all(others.collect(), token.as_ref(), false);
        for (rank, address, answer) in others.into_iter().chain([(first.rank, address, Ok(first))]) {
            match answer {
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
        for (_, address, answer) in answers {
            match answer {
                Ok(answer) => return Ok((address, answer)),
                Err(why @ Unanswered::Refused) => {
                    return Err(Error::invalid(format!("cannot ask {address}: {why}")));
                }
                Err(why) => _ = complaint.get_or_insert(format!("{address}: {why}")),
            }
        }
    }
    let complaint = complaint.unwrap_or_else(|| "that name: it has no address".to_owned());
    Err(Error::System {
        message: format!("no rank answers at {complaint}. Is the job running, with OXCL_SERVE set?"),
    })
}
