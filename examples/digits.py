"""Find the features of scikit-learn's handwritten digits, and draw those that replicate."""

import argparse

from sklearn.datasets import load_digits

from numpyro_ibp import fit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="digits_features.png", help="where to save it")
    parser.add_argument("--images", type=int, default=600, help="how many of the 1797 to fit")
    arguments = parser.parse_args()

    # A pixel counts the ink in a block of 16 dots. The labels are not used.
    X = load_digits().data[: arguments.images]
    result = fit(X, "poisson", noise="plain", num_chains=2)
    print(result)

    figure = result.stable().plot_features(image_shape=(8, 8)).flat[0].figure
    figure.suptitle("Stable features of the digits, and the share of images that hold each")
    figure.savefig(arguments.picture, dpi=80)
    print(f"Saved {arguments.picture}")


if __name__ == "__main__":
    main()
