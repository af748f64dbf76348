//! Communicators made from other communicators.

use oxcl::Communicator;
use oxcl_testkit::Suite;

/// The ranks that the members of `group` have in `world`.
fn members(world: &Communicator, group: &Communicator) -> Vec<u32> {
    let mut members = vec![0; group.world_size()];
    group.all_gather(&[world.rank() as u32], &mut members).unwrap();
    assert_eq!(members[group.rank()], world.rank() as u32);
    members
}

fn split_orders_by_key_and_then_by_rank(world: &Communicator) {
    let (color, key) =
        [(Some(7), 1), (Some(0), 0), (Some(7), -4), (None, 0), (Some(7), 1), (Some(0), -1)][world.rank()];
    for _ in 0..3 {
        let group = world.split(color, key).unwrap();
        let expected = color.map(|color| if color == 7 { vec![2, 0, 4] } else { vec![5, 1] });
        assert_eq!(group.as_ref().map(|group| members(world, group)), expected);
        if let Some(group) = group {
            let reversed = group.split(Some(0), -(group.rank() as i64)).unwrap().unwrap();
            assert!(members(world, &reversed).into_iter().rev().eq(expected.unwrap()));
        }
    }
}

fn listed_groups_need_only_their_members(world: &Communicator) {
    for list in [&[3, 0][..], &[0, 1, 3], &[3, 0], &[1]] {
        if list.contains(&world.rank()) {
            let group = world.subgroup(list).unwrap();
            assert!(members(world, &group).iter().map(|&rank| rank as usize).eq(list.iter().copied()));
        }
    }
    // Rank 2 has waited here all along.
    world.barrier().unwrap();
}

pub fn register(suite: &mut Suite) {
    crate::ranks!(suite; 6 => split_orders_by_key_and_then_by_rank, 4 => listed_groups_need_only_their_members);
}
