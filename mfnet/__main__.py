from mfnet.cli.main import mfnet

if __name__ == "__main__":
    mfnet()
