//! Each part of the plugin interface is used, as the strict plugin counts it.

use oxcl::{Communicator, ReduceOp};
use oxcl_testkit::{Job, Suite};

use crate::support::{count, pattern, strict};

const LARGE: usize = 4 << 20;

fn send_large(comm: &Communicator) {
    let mut data = if comm.rank() == 0 { pattern(LARGE, 1) } else { vec![0; LARGE] };
    if comm.rank() == 0 { comm.send(&data, 1, 0) } else { comm.recv(&mut data, 0, 0) }.unwrap();
    assert!(data == pattern(LARGE, 1));
}

fn every_part(_: &str) {
    let comm = Communicator::from_env().unwrap();
    let mut data = vec![1u32; 100_000];
    (0..10).for_each(|_| comm.all_reduce(&mut data, ReduceOp::Sum).unwrap());
    assert!(data.iter().all(|&sum| sum == 1024));
    // The slots of one link, in each direction, and nothing for each call.
    assert_eq!(count("host registrations"), 2);
    let listed = oxcl::trace::dump_all().buffers;
    assert_eq!(listed.iter().filter(|buffer| buffer.owner == "Strict" && buffer.bytes > 0).count(), 2);

    send_large(&comm);
    // A program's host buffer may be freed at any time, so it does not stay registered.
    assert_eq!([count("host registrations"), count("deregistrations")], [2 + 4 + 1, 1]);
    if comm.rank() == 1 {
        assert_eq!(
            [count("optional completions"), count("receives of 4")],
            [1, (LARGE / (256 << 10)) as u64]
        );
    }
    assert_eq!([count("fused [0, 1]"), count("listened on device 2"), count("closed listeners")], [1, 3, 3]);
    assert!(count("connected from device 2 in class 96") >= 3);

    comm.close().unwrap();
    assert_eq!([count("deregistrations"), count("closed connections")], [7, 6]);
    assert!(count("ended receives") > 10 && count("ended receives") == count("consumed receives"));
}

/// The plugin aborts past 32 requests, and the transfer has 64 slices.
fn requests_stop_at_the_limit(_: &str) {
    let comm = Communicator::from_env().unwrap();
    send_large(&comm);
    assert!(comm.rank() == 1 || count("most open requests") > 24);
    comm.close().unwrap();
}

fn without_a_registration_chunks_carry_the_send(_: &str) {
    let comm = Communicator::from_env().unwrap();
    send_large(&comm);
    let refuses = std::env::var("STRICT_MODE").unwrap() == "no-leases";
    assert_eq!([count("refused registrations"), count("optional completions")], [u64::from(refuses), 0]);
    comm.close().unwrap();
}

fn slots_outlive_a_refusal_to_close(_: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    let slots = oxcl::trace::dump_all().buffers;
    comm.close().unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let is_mapped = |address: u64| maps.lines().any(|line| line.starts_with(&format!("{address:x}-")));
    let mapped = slots.iter().filter(|slots| slots.owner == "Strict" && is_mapped(slots.address)).count();
    // The receiving end, whose receives are posted ahead.
    assert_eq!([count("connections kept open"), mapped as u64], [1, 1]);
}

/// Prints how many connections the plugin has made from which device.
fn report(device: &str) {
    let comm = Communicator::from_env().unwrap();
    comm.all_gather(&[1u8], &mut vec![0u8; comm.world_size()]).unwrap();
    println!("listened {}, fused {}", count(&format!("listened on device {device}")), count("fused [0, 1]"));
    comm.close().unwrap();
}

pub fn register(suite: &mut Suite) {
    suite.scenario("every part", every_part);
    suite.scenario("limit", requests_stop_at_the_limit);
    suite.scenario("no registration", without_a_registration_chunks_carry_the_send);
    suite.scenario("refusal", slots_outlive_a_refusal_to_close);
    suite.scenario("report", report);

    suite.test("every_part_of_the_interface_is_used", || {
        strict(Job::new("every part", 2), "").env("OXCL_TRAFFIC_CLASS", 96).run();
    });
    suite.test("requests_stop_at_the_limit", || drop(strict(Job::new("limit", 2), "slow").run()));
    suite.test("slots_outlive_a_refusal_to_close", || {
        drop(strict(Job::new("refusal", 2), "keeps-open").run())
    });
    suite.test("without_a_registration_chunks_carry_the_send", || {
        for refuser in [0, 1] {
            let mode = |rank| if rank == refuser { "no-leases" } else { "" };
            strict(Job::new("no registration", 2), "").env_by_rank("STRICT_MODE", mode).run();
        }
    });

    let reporting =
        |ranks| strict(Job::new("report", ranks), "").argument(2).env("OXCL_ALGORITHM", "one-shot");
    let auto = |hosts: &[usize]| reporting(hosts.len()).env("OXCL_TRANSPORT", "auto").hosts(hosts);
    let second_in_list = format!("absent,{}", crate::support::library("strict"));
    let only_on_0 = |rank| if rank == 0 { crate::support::library("strict") } else { "none".to_owned() };
    let choices = [
        ("only_between_hosts", auto(&[0, 0, 1, 1]), "listened 2, fused 1"),
        ("not_on_one_host", auto(&[0, 0]), "listened 0"),
        ("not_needed_on_one_host", auto(&[0, 0]).env("NCCL_NET_PLUGIN", "absent"), "listened 0"),
        ("not_unless_all_have_it", auto(&[0, 1]).env_by_rank("NCCL_NET_PLUGIN", only_on_0), "listened 0"),
        ("not_if_sockets_are_named", auto(&[0, 1]).env("NCCL_NET", "Socket"), "listened 0, fused 0"),
        ("by_its_name", auto(&[0, 1]).env("NCCL_NET", "sTRICT"), "listened 1"),
        ("from_a_list", auto(&[0, 1]).env("NCCL_NET_PLUGIN", second_in_list), "listened 1"),
        ("on_a_named_device", reporting(2).env("OXCL_NET_DEVICES", 1).argument(1), "listened 1, fused 0"),
    ];
    for (name, job, expected) in choices {
        suite.test(format!("chosen::{name}"), move || {
            job.run().iter().for_each(|output| assert!(output.contains(expected), "{output}"));
        });
    }
    suite.test("chosen::from_the_library_path", move || {
        let folder = std::env::temp_dir().join(format!("oxcl-net-path-{}", std::process::id()));
        std::fs::create_dir_all(&folder).unwrap();
        for (file, name) in [("libnccl-net-short.so", "short"), ("libnccl-net.so", "")] {
            std::os::unix::fs::symlink(crate::support::library("strict"), folder.join(file)).unwrap();
            let job =
                strict(Job::new("report", 2), "").argument(2).env("OXCL_TRANSPORT", "auto").hosts(&[0, 1]);
            let outputs = job.env("LD_LIBRARY_PATH", folder.display()).env("NCCL_NET_PLUGIN", name).run();
            assert!(outputs[0].contains("listened 1"), "{outputs:?}");
        }
        std::fs::remove_dir_all(folder).unwrap();
    });
}
