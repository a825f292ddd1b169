from flatsharp.training import Images, RunSpec


def test_the_same_images_give_the_same_run_id_in_any_layout(sample, tmp_path):
    images = sample("cifar10")
    folders = [
        write(tmp_path / write.__name__)
        for write in (images.packed, images.parquet, images.folders)
    ]
    specs = [
        RunSpec(
            Images("cifar10", str(folder), train_per_class=2),
            "resnet18",
            4,
            1,
            10,
            0.1,
            augment=True,
        )
        for folder in folders
    ]
    assert len({spec.run_id for spec in specs}) == 1
    assert specs[0].replace(data=Images("cifar10", str(folders[0]))).run_id != specs[0].run_id
